"""Redis's part in a fleet: it stores posts, keeps the clock, and lets one member deal at a time.

A fleet is one hash, so that eviction, replication and resharding take all of it or none. Besides the fields
named here it has, for each member, `p:` its post, `t:` the time of that, and `g:` its grant.
"""

# A full Redis refuses a script only if its first write takes memory. A fleet needs little, and its workers
# may be the very ones that would empty that Redis.
_KEEP = "redis.call('EXPIRE', KEYS[1], 30 * 86400)"

# Of the clock: it starts with the epoch, and stands still while nobody at all is heard. Neither an outage
# nor a jump of the server's own clock therefore counts against any lease.
POST = f"""
{_KEEP}
local key, member, post, longest_gap, urgent = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4] == '1'
local time = redis.call('TIME')
local wall = time[1] + time[2] / 1e6
-- A promoted replica has another id, and what it knows may be stale.
local server = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
if redis.call('HGET', key, 'server') ~= server then
    redis.call('DEL', key)
    redis.call('HSET', key, 'server', server, 'epoch', string.sub(server, 1, 8) .. time[1] .. '.' .. time[2],
        'wall', wall, 'clock', 0, 'due', 0, 'not_before', 0, 'changed', 0, 'summary', '[]')
    {_KEEP}
end
local epoch, last, clock, due, not_before, changed, summary, question, asked_at, old, grant = unpack(
    redis.call('HMGET', key, 'epoch', 'wall', 'clock', 'due', 'not_before', 'changed', 'summary',
        'question', 'asked_at', 'p:' .. member, 'g:' .. member))
local gap = wall - last
clock = tonumber(clock)
if gap >= 0 and gap <= longest_gap then clock = clock + gap else not_before, due = 0, 0 end
redis.call('HSET', key, 'wall', wall, 'clock', clock, 'p:' .. member, post, 't:' .. member, clock)

local again_in, whole = -1, false
if old ~= post or changed == '1' or clock >= tonumber(due) then
    if clock >= tonumber(not_before) or (urgent and redis.call('HLEN', key) < 300) then
        -- Should this dealer stall, another takes over, and the new version voids its deal.
        redis.call('HINCRBY', key, 'version', 1)
        redis.call('HSET', key, 'changed', 0, 'not_before', clock + 0.25, 'due', clock)
        whole = table.concat(redis.call('HGETALL', key), '\\n')
    elseif changed == '0' then
        redis.call('HSET', key, 'changed', 1)
        again_in = not_before - clock
    end
end
if not asked_at or clock - asked_at > 5 then question = '' end
return {{epoch, grant or '0 0', summary, tostring(again_in), question, whole}}
"""

COMMIT = f"""
{_KEEP}
local key, deal = KEYS[1], cjson.decode(ARGV[1])
local epoch, version, clock, changed = unpack(
    redis.call('HMGET', key, 'epoch', 'version', 'clock', 'changed'))
if epoch ~= deal.epoch or version ~= deal.version then return false end
for member, heard_at in pairs(deal.dropped) do
    if redis.call('HGET', key, 't:' .. member) ~= heard_at then
        redis.call('HSET', key, 'not_before', 0)
        return false
    end
end
for member in pairs(deal.dropped) do
    redis.call('HDEL', key, 'p:' .. member, 't:' .. member, 'g:' .. member)
end
redis.call('HSET', key, 'ledger', ARGV[2], 'summary', deal.summary, 'due', deal.due,
    'not_before', clock + deal.spacing)
for member, grant in pairs(deal.grants) do
    redis.call('HSET', key, 'g:' .. member, grant)
    if member ~= deal.dealer then redis.call(deal.publish, key .. ':' .. member, '') end
end
return changed
"""

ASK = """
local clock = redis.call('HGET', KEYS[1], 'clock')
if clock then
    redis.call('HSET', KEYS[1], 'question', ARGV[2], 'asked_at', clock)
    for index = 3, #ARGV do redis.call(ARGV[1], KEYS[1] .. ':' .. ARGV[index], '') end
end
"""

ANSWER = """
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], 10)
"""
