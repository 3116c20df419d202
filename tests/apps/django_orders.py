"""Orders in PostgreSQL, behind examples/django/fence.py. tests/apps/express_orders.mjs is its twin."""

import json
import os
import runpy
import time
from pathlib import Path
from urllib.parse import urlsplit

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

database = urlsplit(os.environ["DATABASE_URL"])
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.stall", f"{__name__}.fenced"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": database.path[1:],
            "USER": database.username,
            "HOST": database.hostname,
            "PORT": database.port,
            "ATOMIC_REQUESTS": True,
        }
    },
    SETTLE_TOKEN=os.environ["SETTLE_TOKEN"],
    FENCED_PATHS=r"/orders$",
)
fence = runpy.run_path(Path(__file__).parents[2] / "examples/django/fence.py")
fenced = fence["middleware"]


def stall_at(point, request):
    """Says that the request has got here, and waits while the file `stall` exists."""
    if request.GET.get("stall") == point:
        Path(f"at-{json.loads(request.body)['item']}").touch()
        while Path("stall").exists():
            time.sleep(0.1)


def stall(get_response):
    def stalling(request):
        stall_at("before", request)
        response = get_response(request)
        connection.close()
        stall_at("after", request)
        return response

    return stalling


def order(request):
    item = json.loads(request.body)["item"]
    with connection.cursor() as db:
        db.execute("INSERT INTO orders (item) VALUES (%s) RETURNING id", [item])
        (number,) = db.fetchone()
    stall_at("inside", request)
    if "fail" in request.GET:
        raise RuntimeError("a bug in the view")
    return JsonResponse({"id": number, "item": item}, status=201, headers={"Location": f"/orders/{number}"})


urlpatterns = [path("orders", order), path("oncegate/settle", fence["settle"])]
app = get_wsgi_application()
