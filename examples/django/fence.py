"""An Oncegate fence for Django on PostgreSQL. `oncegate example fence-table` prints its table.
It was tested with Django 5.2 and psycopg 3.3.

Put "fence.middleware" first in MIDDLEWARE, add path("oncegate/settle", fence.settle) to your URLs, and set
SETTLE_TOKEN and FENCED_PATHS, such as r"/orders(/|$)": the views that do all their work in the default database.

A keyed request is one transaction, with the attempt's row and the response. The view's own become savepoints.
Send a job to a queue with transaction.on_commit, or Celery's delay_on_commit, so that it waits for the real commit.
"""

import base64
import json
import re

from django.conf import settings
from django.db import DatabaseError, connection, connections, transaction
from django.http import HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt

INSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES (%s, %s) ON CONFLICT DO NOTHING"
SAVE = "UPDATE oncegate_attempts SET response = %s WHERE id = %s AND acted AND response = '{}'"
# The gateway releases a key after these, so they must leave no work behind.
ROLLED_BACK = {401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431, *range(500, 600)}
QUOTED = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1", re.S)
ENDS = re.compile(r"(^|;)\s*(BEGIN|START|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+TO))\b", re.I)
FAILED = 3  # libpq's status of a transaction in which a statement has failed


class Nested:
    """Stands in for some methods of Django's connection, which goes on believing that it is in autocommit mode."""

    METHODS = ("_set_autocommit", "_commit", "_rollback", "on_commit", "create_cursor", "connect")

    def __init__(self, db):
        self.db, self.driver, self.hooks, self.really_on_commit = db, db.connection, [], db.on_commit
        self.used, self.refusal, self.really_create_cursor = False, None, db.create_cursor

    def send(self, sql, *values):
        with self.db.wrap_database_errors, self.driver.cursor() as cursor:
            cursor.execute(sql, values or None)
            return cursor.rowcount

    def _set_autocommit(self, on):
        if on != self.db.autocommit:
            self.send("RELEASE view" if on else "SAVEPOINT view")

    def _commit(self):
        if not self.db.autocommit:
            failed = self.driver.info.transaction_status == FAILED
            self.send("ROLLBACK TO view" if failed else "RELEASE view; SAVEPOINT view")

    def _rollback(self):
        if not self.db.autocommit:
            self.send("ROLLBACK TO view")

    def on_commit(self, func, robust=False):
        self.really_on_commit(lambda: self.hooks.append((func, robust)))

    def connect(self):
        raise DatabaseError("The fence needs a request to keep its connection")

    def create_cursor(self, name=None):
        self.used = True
        return self.really_create_cursor(name)

    def execute(self, execute, sql, *rest):
        text = QUOTED.sub(" ", sql.as_string(self.driver) if hasattr(sql, "as_string") else sql)
        if ENDS.search(text):
            self.refusal = DatabaseError("The fence needs transaction.atomic() in place of BEGIN, COMMIT and ROLLBACK")
            raise self.refusal
        if not self.db.autocommit or text.lstrip().upper().startswith("SELECT"):
            return execute(sql, *rest)
        with transaction.atomic():  # so that the view can catch its error and go on
            return execute(sql, *rest)


def middleware(get_response):
    def fenced(request):
        if not (attempt := request.headers.get("Oncegate-Attempt")):
            return get_response(request)
        db = connections["default"]
        db.ensure_connection()
        nested = Nested(db)
        nested.driver.autocommit = False  # so nothing stays unless this commits it
        vars(db).update({name: getattr(nested, name) for name in Nested.METHODS})
        try:
            if not nested.send(INSERT, attempt, True):  # it has been settled, or has come twice
                response = HttpResponse(status=409, headers={"Oncegate-Outcome": "unknown"})
            else:
                with db.execute_wrapper(nested.execute):
                    response = get_response(request)
                    if response.streaming:  # its generator may do the work
                        response.streaming_content = [b"".join(response)]
                db._rollback()  # what the view has left open
                if response.status_code in ROLLED_BACK:
                    nested.hooks.clear()
                elif nested.refusal:  # the view has caught it, so a part of its work is missing
                    raise nested.refusal
                elif nested.send(SAVE, _saved(response), attempt):
                    nested.driver.commit()
                else:
                    raise DatabaseError("The view has rolled the fence's transaction back")
        finally:
            for name in Nested.METHODS:
                delattr(db, name)
            if db.connection is nested.driver and not nested.driver.closed:
                nested.driver.rollback()
                db.set_autocommit(True)
            else:
                db.close()
        for hook, robust in nested.hooks:
            db.on_commit(hook, robust)
        # A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us.
        if nested.used or response.status_code == 202 or response.status_code >= 300 or "Oncegate-Outcome" in response:
            response["Oncegate-Attempt"] = attempt
        return response

    return fenced


def _saved(response):
    body = b"".join(response)
    if response.streaming:
        response.streaming_content = [body]
    headers = [*response.items(), *(("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values())]
    saved = {"status": response.status_code, "headers": [f"{name}: {value}" for name, value in headers]}
    return json.dumps({**saved, "body_base64": base64.b64encode(body).decode()})


@csrf_exempt
@transaction.non_atomic_requests  # the insert must commit before the row is read
def settle(request):
    token = settings.SETTLE_TOKEN
    if not token or not constant_time_compare(request.headers.get("Authorization", ""), f"Bearer {token}"):
        return HttpResponse(status=401)
    asked = json.loads(request.body)
    if not re.match(settings.FENCED_PATHS, asked["path"]):
        return HttpResponse(status=404)
    with connection.cursor() as db:
        db.execute(INSERT, [asked["attempt"], False])  # this waits for an open transaction, and shuts out a late one
        db.execute("SELECT acted, response::text FROM oncegate_attempts WHERE id = %s", [asked["attempt"]])
        acted, response = db.fetchone()
    return JsonResponse({"attempt": asked["attempt"], "acted": acted, **json.loads(response)})


settle.login_required = False  # for LoginRequiredMiddleware, in a way that older versions of Django ignore
