from typing import Annotated

from fastapi import BackgroundTasks, Depends, FastAPI, Request, WebSocket
from fastapi.responses import PlainTextResponse, StreamingResponse

from forebay.asgi import TenantMiddleware, from_header
from tests.web.programs import shared
from tests.web.programs.shared import pool, where

api = FastAPI(default_response_class=PlainTextResponse)
app = TenantMiddleware(api, tenant=from_header("x-tenant"), **shared.OPTIONS)
later = []

api.get("/where")(where)
api.get("/exhaust")(shared.exhaust)
api.get("/slow")(shared.slow)
api.get("/bug")(lambda: 1 / 0)
api.get("/record")(lambda path: repr(shared.last_record(path)))
api.get("/later")(lambda: " ".join(later))
api.get("/stream/{count}")(lambda count: StreamingResponse(where() + "\n" for _ in range(int(count))))


def connection():
    with pool.connection() as conn:
        yield conn


@api.get("/dependency", response_model=str)
def dependency(conn: Annotated[object, Depends(connection)]):
    return conn.execute("select current_database()").fetchone()[0]


@api.post("/upload")
async def upload(request: Request):
    return str(len(await request.body()))


@api.post("/later")
def schedule(tasks: BackgroundTasks):
    tasks.add_task(lambda: later.append(where()))


@api.websocket("/socket")
async def socket(websocket: WebSocket):
    where()
    await websocket.accept()
    async for _ in websocket.iter_text():
        await websocket.send_text(where())
