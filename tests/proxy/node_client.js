const assert = require("node:assert/strict");
const { Client } = require("pg");

async function work(number) {
  const client = new Client({ connectionString: process.argv[2], statement_timeout: 20000 + number });
  await client.connect();
  await client.query("select set_config($1, $2, false)", ["app.number", number]);
  const text = "select name, current_setting('app.number')::int as number from items where id = $1";
  for (let id = 1; id <= 20; id++) {
    const { rows } = await client.query({ name: "read", text, values: [id] });
    assert.deepEqual(rows, [{ name: `item ${id}`, number }]);
  }
  await client.query("begin");
  await assert.rejects(client.query("select 1 / $1", [0]), { code: "22012" });
  await client.query("rollback");
  const { rows } = await client.query("show statement_timeout");
  assert.equal(rows[0].statement_timeout, `${20000 + number}ms`);
  await client.end();
}

Promise.all([1, 2, 3, 4, 5, 6].map(work)).then((done) => console.log(`${done.length} clients done`));
