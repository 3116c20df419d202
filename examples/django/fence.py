"""An Oncegate fence for Django on PostgreSQL. Its table is in fence.sql.

Put "fence.middleware" first in MIDDLEWARE, add path("oncegate/settle", fence.settle) to your URLs, and set
SETTLE_TOKEN and FENCED_PATHS, such as r"/orders(/|$)": the views that do all their work in the default database.
"""

import base64
import json
import re

from django.conf import settings
from django.db import connection, transaction
from django.http import HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt

INSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES (%s, %s) ON CONFLICT DO NOTHING"


def middleware(get_response):
    def fenced(request):
        if not (attempt := request.headers.get("Oncegate-Attempt")):
            return get_response(request)
        with transaction.atomic(), connection.cursor() as db:
            db.execute(INSERT, [attempt, True])
            if not db.rowcount:  # it has been settled, and comes too late
                response = HttpResponse(status=409, headers={"Oncegate-Outcome": "unknown"})
            elif (response := get_response(request)).status_code >= 500 or response.status_code in (401, 403, 429):
                transaction.set_rollback(True)
            else:
                db.execute("UPDATE oncegate_attempts SET response = %s WHERE id = %s", [_saved(response), attempt])
        response["Oncegate-Attempt"] = attempt
        return response

    return fenced


def _saved(response):
    if response.streaming:
        return "{}"
    headers = [*response.items(), *(("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values())]
    saved = {"status": response.status_code, "headers": [f"{name}: {value}" for name, value in headers]}
    return json.dumps({**saved, "body_base64": base64.b64encode(response.content).decode()})


@csrf_exempt
@transaction.non_atomic_requests  # the insert must commit before the row is read
def settle(request):
    if not constant_time_compare(request.headers.get("Authorization", ""), f"Bearer {settings.SETTLE_TOKEN}"):
        return HttpResponse(status=401)
    asked = json.loads(request.body)
    if not re.match(settings.FENCED_PATHS, asked["path"]):
        return HttpResponse(status=404)
    with connection.cursor() as db:
        db.execute(INSERT, [asked["attempt"], False])  # this waits for an open transaction, and shuts out a late one
        db.execute("SELECT acted, response::text FROM oncegate_attempts WHERE id = %s", [asked["attempt"]])
        acted, response = db.fetchone()
    return JsonResponse({"attempt": asked["attempt"], "acted": acted, **json.loads(response)})
