"""Orders in PostgreSQL, behind examples/django/fence.py."""

import contextlib
import json
import os
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.core.wsgi import get_wsgi_application
from django.db import DatabaseError, Error, IntegrityError, connection, models, transaction
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path

database = urlsplit(os.environ["DATABASE_URL"])
LOGIN = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
]
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.stall", f"{__name__}.fenced", f"{__name__}.choose", *LOGIN],
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    SECRET_KEY="for the tests",
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": database.path[1:],
            "USER": database.username,
            "HOST": database.hostname,
            "PORT": database.port,
            "ATOMIC_REQUESTS": True,
            "CONN_MAX_AGE": 60,
        }
    },
    LOGGING={
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"stderr": {"class": "logging.StreamHandler"}},
        "root": {"handlers": ["stderr"]},
    },
    SETTLE_TOKEN=os.environ["SETTLE_TOKEN"],
    FENCED_PATHS=r"/orders$",
)
django.setup()
fence = runpy.run_path(os.environ["FENCE"])
fenced = fence["middleware"]
own_transactions = transaction.non_atomic_requests


class Order(models.Model):
    item = models.TextField()

    class Meta:
        app_label, db_table = "shop", "orders"


class Customer(models.Model):
    name = models.TextField(primary_key=True)

    class Meta:
        app_label, db_table = "shop", "customers"


def item(request):
    return json.loads(request.body)["item"]


def stall_at(point, request):
    if request.GET.get("stall") == point:
        Path(f"at-{item(request)}").touch()
        while Path("stall").exists():
            time.sleep(0.1)


def stall(get_response):
    def stalling(request):
        stall_at("before", request)
        response = get_response(request)
        stall_at("after", request)
        if "stall" in request.GET:
            connection.close()  # 200 threads would keep most of the server's connections
        return response

    return stalling


def choose(get_response):
    def choosing(request):
        if request.path == "/orders":
            request.path_info = f"/{request.GET.get('how', 'plain')}"
        return get_response(request)

    return choosing


def sql(statement, *values):
    with connection.cursor() as db:
        db.execute(statement, values)
        return db.fetchone()[0] if db.description else None


def place(request, suffix=""):
    number = Order.objects.create(item=item(request) + suffix).id
    stall_at("inside", request)
    return number


def placed(request, number):
    response = JsonResponse({"id": number, "item": item(request)}, status=201)
    response["Location"] = f"/orders/{number}"
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    return response


def error(status):
    return JsonResponse({}, status=status)


def plain(request):
    return placed(request, place(request))


@own_transactions
def bare(request):
    return placed(request, place(request))


@own_transactions
def rollback(request):
    with contextlib.suppress(IntegrityError), transaction.atomic():
        place(request, "-lost")
        Customer.objects.create(name="ann")
    stall_at("between", request)
    return placed(request, place(request))


@own_transactions
def early(request):
    with transaction.atomic():
        place(request, "-first")
    stall_at("between", request)
    with transaction.atomic():
        return placed(request, place(request))


def nested(request):
    with contextlib.suppress(IntegrityError), transaction.atomic():
        place(request, "-lost")
        Customer.objects.create(name="ann")
    return placed(request, place(request))


@own_transactions
def durable(request):
    with transaction.atomic(durable=True):
        transaction.on_commit(lambda: connection.connection.autocommit or os.abort())  # not before the real one
        return placed(request, place(request))


@own_transactions
def strict(request):
    with transaction.atomic():
        sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        return placed(request, place(request))


@own_transactions
def function(request):
    return placed(request, sql("SELECT place(%s)", item(request)))


@own_transactions
def stubborn(request):
    try:
        with transaction.atomic():
            return placed(request, place(request))
    except DatabaseError:
        return placed(request, place(request))


@own_transactions
def conflict(request):
    try:
        Customer.objects.create(name="ann")
    except IntegrityError:
        return error(409)
    return placed(request, place(request))


def dry(request):
    place(request)
    transaction.set_rollback(True)
    return JsonResponse({})


def refused(request):
    Customer.objects.count()
    return error(403)


def forbidden(request):
    place(request)
    return error(403)


def bug(request):
    place(request)
    raise RuntimeError("a bug in the view")


@own_transactions
def late_bug(request):
    place(request)
    raise RuntimeError("a bug in the view")


def uncommittable(request):
    sql("INSERT INTO coupons VALUES ('used')")
    return placed(request, place(request))


@own_transactions
def by_hand(request):
    sql("BEGIN")
    place(request, "-lost")
    sql("ROLLBACK")
    sql("BEGIN")
    number = place(request)
    sql("/* done; */ commit;")
    return placed(request, number)


@own_transactions
def script(request):
    sql("BEGIN; SELECT place(%s); COMMIT", item(request))
    return placed(request, 0)


@own_transactions
def hushed(request):
    with contextlib.suppress(DatabaseError):
        script(request)
    return placed(request, 0)


@own_transactions
def driver(request):
    with connection.cursor() as db:
        db.callproc("place", [item(request)])
    return placed(request, 0)


@own_transactions
def elsewhere(request):
    def work():
        with contextlib.closing(connection):
            return place(request)

    with ThreadPoolExecutor() as pool:
        return placed(request, pool.submit(work).result())


@own_transactions
def reconnect(request):
    try:
        with transaction.atomic():
            place(request, "-lost")
            stall_at("between", request)
            place(request, "-lost")
    except Error:
        connection.close()
    with transaction.atomic():
        return placed(request, place(request))


@own_transactions
def job(request):
    with transaction.atomic():
        number = place(request)
        transaction.on_commit(Path(f"job-{item(request)}").touch)
    stall_at("between", request)
    return error(500) if item(request) == "fails" else placed(request, number)


def streamed(request):
    return StreamingHttpResponse((str(place(request)) for _ in range(1)), status=201)


views = [plain, bare, rollback, early, nested, strict, function, stubborn, conflict, dry, refused, forbidden, bug]
views += [durable, late_bug, uncommittable, by_hand, script, driver, elsewhere, streamed, reconnect, job, hushed]
urlpatterns = [
    path("oncegate/settle", fence["settle"]),
    *(path(view.__name__, login_not_required(view)) for view in views),
]
app = get_wsgi_application()
