"""A shop with Flask's default sessions, which rewrite their cookie on each flash()."""

import threading
import uuid

from flask import Flask, flash, get_flashed_messages, redirect, session

app = Flask(__name__)
app.secret_key = "for the tests"
orders, clicks_done, loading = [], threading.Event(), threading.Event()


@app.get("/")
def form():
    session["user"] = "ann"
    return f"""<form method="post" action="/purchase"><input type="hidden" name="request_id" value="{uuid.uuid4()}">
        <button id="buy">Buy</button></form>"""


@app.post("/purchase")
def purchase():
    orders.append(session["user"])
    flash(f"Order {len(orders)} is placed")
    return redirect(f"/orders/{len(orders)}", 303)


@app.get("/orders/<int:number>")
def order(number):
    if not loading.is_set():  # the first load is slow, so the second click comes while the form is still shown
        loading.set()
        clicks_done.wait(30)
    clicks_done.set()
    return f'<p id="done">Order {number}: {" ".join(get_flashed_messages())}</p>'


@app.get("/loading")
def until_loading():
    return {"loading": loading.wait(30), "orders": len(orders)}
