"""A shop with Django's signed-cookie sessions, messages and CSRF protection."""

import uuid

from django.conf import settings
from django.contrib import messages
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse
from django.middleware.csrf import get_token
from django.shortcuts import redirect
from django.urls import path

settings.configure(
    SECRET_KEY="for the tests",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
)
orders = []


def form(request):
    request.session["user"] = "ann"
    return HttpResponse(f"csrfmiddlewaretoken={get_token(request)}&request_id={uuid.uuid4()}")


def purchase(request):
    orders.append(request.session["user"])
    request.session["last_order"] = len(orders)
    messages.success(request, "Your order is placed")
    return redirect(f"/orders/{len(orders)}")


urlpatterns = [
    path("", form),
    path("purchase", purchase),
    path("count", lambda _: JsonResponse(len(orders), safe=False)),
]
app = get_wsgi_application()
