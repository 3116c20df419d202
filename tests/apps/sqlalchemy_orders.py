"""The handlers that the FastAPI and Flask apps share. Each gives an order's id, or a status with no order."""

import contextlib
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

from sqlalchemy import Text, func, insert, select, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

fence = runpy.run_path(os.environ["FENCE"])
KEPT = []


def fence_for(engine):
    return fence["Fence"](engine, token=os.environ["SETTLE_TOKEN"], paths=r"/orders$")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str] = mapped_column(Text)


class Customer(Base):
    __tablename__ = "customers"
    name: Mapped[str] = mapped_column(Text, primary_key=True)


class Handlers:
    """Its app commits the session at the end, unless the handler raises."""

    def __init__(self, session, item, stall, sleep=time.sleep):
        self.session, self.item, self.stall, self.sleep = session, item, stall, sleep

    def stall_at(self, point):
        if self.stall == point:
            Path(f"at-{self.item}").touch()
            while Path("stall").exists():
                self.sleep(0.1)

    def place(self, suffix=""):
        self.session.add(order := Order(item=self.item + suffix))
        self.session.flush()
        self.stall_at("inside")
        return order.id

    def add_ann(self):
        self.session.add(Customer(name="ann"))
        self.session.flush()

    def plain(self):
        return self.place()

    def bare(self):
        with self.session.get_bind().begin() as db:
            return db.execute(insert(Order).values(item=self.item)).inserted_primary_key[0]

    def rollback(self):
        try:
            self.place("-lost")
            self.add_ann()
        except IntegrityError:
            self.session.rollback()
        self.stall_at("between")
        return self.place()

    def early(self):
        self.place("-first")
        self.session.commit()
        self.stall_at("between")
        return self.place()

    def nested(self):
        with contextlib.suppress(IntegrityError), self.session.begin_nested():
            self.place("-lost")
            self.add_ann()
        return self.place()

    def strict(self):
        self.session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        return self.place()

    def aside(self):
        self.session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        number = self.place()
        with Session(self.session.get_bind()) as other, other.begin():
            other.add(Order(item=f"{self.item}-first"))
        return number

    def function(self):
        return self.session.scalar(select(func.place(self.item)))

    def stubborn(self):
        try:
            number = self.place()
            self.session.commit()
        except Exception:
            self.session.rollback()
            return self.place()
        return number

    def conflict(self):
        try:
            self.add_ann()
        except IntegrityError:
            self.session.rollback()
        return HTTPStatus.CONFLICT

    def dry(self):
        self.place()
        self.session.rollback()
        return HTTPStatus.OK

    def refused(self):
        self.session.scalars(select(Customer)).all()
        return HTTPStatus.FORBIDDEN

    def forbidden(self):
        self.place()
        return HTTPStatus.FORBIDDEN

    def bug(self):
        self.place()
        raise RuntimeError("a bug in the handler")

    def late_bug(self):
        self.place()
        self.session.commit()
        raise RuntimeError("a bug in the handler")

    def uncommittable(self):
        self.session.execute(text("INSERT INTO coupons VALUES ('used')"))
        return self.place()

    def swallowed(self):
        with contextlib.suppress(IntegrityError):
            self.session.execute(text("INSERT INTO customers VALUES ('ann')"))
        return HTTPStatus.CONFLICT

    def script(self):
        number = self.place()
        mariadb = self.session.get_bind().name == "mariadb"
        self.session.execute(text("CREATE TABLE IF NOT EXISTS notes (id int)" if mariadb else "COMMIT"))
        return number

    def hushed(self):
        with contextlib.suppress(RuntimeError):
            self.script()
        return 0

    def procedure(self):
        self.session.execute(text("CALL commit_an_order()"))
        return self.place()

    def recheck(self):
        self.session.get(Customer, "ann")
        self.session.commit()
        self.stall_at("between")
        return HTTPStatus.CONFLICT if self.session.scalar(select(Order.id)) else self.place()

    def driver(self):
        self.session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})
        return self.place()

    def elsewhere(self):
        with ThreadPoolExecutor() as pool:  # whose thread doesn't know the request
            return pool.submit(self.bare).result()

    def reconnect(self):
        try:
            self.place("-lost")
            self.stall_at("between")
            self.place("-lost")
        except DBAPIError:
            self.session.rollback()
        return self.place()

    def deadlock(self):
        self.session.execute(text("SELECT * FROM customers WHERE name = 'ann' FOR UPDATE"))
        self.stall_at("between")
        with contextlib.suppress(DBAPIError):
            self.session.execute(text("INSERT INTO customers VALUES ('bob')"))
        return self.place()

    def job(self):
        number = self.place()
        self.session.commit()
        fence["after_commit"](Path(f"job-{self.item}").touch)
        self.stall_at("between")
        return HTTPStatus.INTERNAL_SERVER_ERROR if self.item == "fails" else number

    def kept(self):
        """Like a session that outlives its request, it writes through a connection that an earlier one took."""
        if not KEPT:
            KEPT.append(self.session.get_bind().connect())
        with KEPT[0].begin():
            return KEPT[0].execute(insert(Order).values(item=self.item)).inserted_primary_key[0]
