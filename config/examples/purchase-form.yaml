# yaml-language-server: $schema=../schema.json
# A form that is clicked five times.
#
# One order is placed, and every click gets the same answer, however the session cookie has changed meanwhile. The same
# id with other fields gets a page that says that the form can't be sent again. URL-encoded and multipart forms both work.
#
# Give each rendering of the form a new id, the one that shows validation errors too. A customer who goes back to the
# old form and corrects it gets the gateway's page, unless you switch on the entry of `release_on` that fits your app.
#
# Two tabs that each loaded the form have two ids, and make two orders. So does going back to a page that is sent with
# `Cache-Control: no-store`. To allow one order for each cart, put the cart's id in the field.
#
# A replay sets the first response's cookies again. If the session lives in its cookie, that takes it back to the time
# of the order.
#
# A browser gets the redirect of /whoami, so let its login page lead back to the form. With no such page, leave
# `caller` out. Clicks then replay only while the cookies are as they were, or as the first response set them. Other
# clicks get the gateway's page, and still order nothing.
upstream: http://127.0.0.1:3000
routes:
  - name: purchase
    path: /purchase
    key: form:request_id     # <input type="hidden" name="request_id">, a new UUID for each rendering
    require_key: true
    caller:                  # a page of yours that names the user, and redirects a guest to the login page
      auth: {url: /whoami, id: header:X-User-Id}
    fingerprint:             # the CSRF fields of Django, Flask-WTF, Rails and Laravel
      ignore: [form:csrfmiddlewaretoken, form:csrf_token, form:authenticity_token, form:_token]
    release_on:              # nothing was ordered, so the same form may be sent again
      - 403+body             # a stale CSRF token in Django
      - 419                  # and in Laravel
      - 429
      # Switch one of these on only if your app never gives that answer once it has ordered:
      # - 400                # a stale CSRF token in Flask-WTF
      # - 422                # a stale CSRF token or a validation error in Rails
      # - {status: 302, redirect_to: /login}
      # - {status: 200, content_type: text/html}   # Django's form with its errors, if every success redirects
