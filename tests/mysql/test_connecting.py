"""URLs, TLS and logins."""

import ssl

import pytest
import trustme

import forebay


async def cipher(pool):
    return (await pool.call(pool.pool.fetchone, "SHOW STATUS LIKE 'Ssl_cipher'", tenant="a"))[1]


async def test_tls_is_used_when_offered_with_one_context(backend):
    pool = backend.pool()
    assert await cipher(pool)
    async with pool.connection("a") as first, pool.connection("b") as second:
        name = "_ssl_context" if backend.asynchronous else "ctx"
        assert getattr(first.conn, name) is getattr(second.conn, name)
    assert not await cipher(backend.pool(backend.url("{tenant}") + "?ssl-mode=DISABLED"))


async def test_a_server_without_tls(odd_backend):
    assert not await cipher(odd_backend.pool())
    with pytest.raises(forebay.Unavailable):
        await cipher(odd_backend.pool(odd_backend.url("{tenant}") + "?ssl-mode=required"))


async def test_certificates_are_verified(backend, tmp_path):
    url = backend.url("{tenant}")
    assert await cipher(backend.pool(f"{url}?ssl_ca={backend.server.ca_file}"))
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "ca.pem")
    for query in (f"ssl-ca={stranger}", f"ssl-mode=required&ssl-ca={stranger}", "ssl-mode=verify_identity"):
        with pytest.raises(forebay.Unavailable) as caught:
            await cipher(backend.pool(f"{url}?{query}"))
        assert "CERTIFICATE_VERIFY_FAILED" in str(caught.value.__cause__)


async def test_tls_can_come_from_the_options(backend):
    options = {"ssl": ssl.create_default_context(cafile=backend.server.ca_file)}
    assert await cipher(backend.pool(options=options))
    with pytest.raises(forebay.ConfigError, match="not in both"):
        await cipher(backend.pool(backend.url("{tenant}") + "?ssl-mode=required", options=options))


async def test_a_password_outside_latin_1(backend):
    backend.server.create_role(user := f"{backend.user}_é", password="пароль")
    assert await backend.pool(backend.server.url("tenant_a", user, "mariadb")).owner() == "a"
    with pytest.raises(forebay.Unavailable):
        await backend.pool(backend.url("a"), password="wrong").owner()


async def test_a_unix_socket(backend):
    url = f"mysql://root@/tenant_a?unix_socket={backend.server.directory / 'socket'}"
    assert await backend.pool(url).owner() == "a"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://db/app?sslmode=required", "did you mean ssl-mode"),
        ("mysql://db/app?ssl-mode=yes", "one of disabled"),
        ("mysql://db/app?ssl-mode=verify_ca", "needs ssl-ca"),
        ("mysql://db/app?ssl-mode=preferred&ssl-ca=ca.pem", "could ignore"),
        ("mysql://db/app?ssl-ca=", "needs a value"),
        ("mysql://one,two/app", "one host"),
        ("mysql+asyncmy://db/app", "AsyncPool"),
    ],
)
def test_a_url_that_cannot_work_is_refused(url, message):
    with pytest.raises(forebay.ConfigError, match=message):
        forebay.Pool(url)


def test_pymysql_needs_threads():
    with pytest.raises(forebay.ConfigError, match=r"use forebay\.Pool"):
        forebay.AsyncPool("mysql+pymysql://db/app")
