"""Orders behind examples/sqlalchemy/fence.py: in PostgreSQL with an async engine, or in MariaDB with a plain one."""

import asyncio
import os
from http import HTTPStatus
from typing import Annotated

from fastapi import Body, Depends, FastAPI
from fastapi.responses import JSONResponse
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_

from tests.apps.sqlalchemy_orders import Handlers, fence_for

url = os.environ["DATABASE_URL"]
app = FastAPI(root_path="/api")  # as behind a proxy that strips it
Item = Annotated[str, Body(embed=True)]


def respond(result, item):
    if isinstance(result, HTTPStatus):
        return JSONResponse({}, result)
    response = JSONResponse({"id": result, "item": item}, 201, {"Location": f"/orders/{result}"})
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    return response


if url.startswith("mariadb"):
    engine = create_engine(url.replace(":", "+pymysql:", 1), pool_size=40)

    def get_session():
        with Session(engine) as session:
            yield session
            session.commit()

    @app.post("/orders")
    def order(item: Item, session: Annotated[Session, Depends(get_session)], how: str = "plain", stall: str = ""):
        return respond(getattr(Handlers(session, item, stall), how)(), item)

else:
    engine = create_async_engine(url.replace(":", "+asyncpg:", 1), pool_size=40)

    async def get_session():
        async with AsyncSession(engine) as session:
            yield session
            await session.commit()

    @app.post("/orders")
    async def order(item: Item, db: Annotated[AsyncSession, Depends(get_session)], how: str = "plain", stall: str = ""):
        def handle(session):
            return getattr(Handlers(session, item, stall, lambda seconds: await_(asyncio.sleep(seconds))), how)()

        return respond(await db.run_sync(handle), item)


app.add_middleware(fence_for(engine).asgi)
