"""Each case of the conformance suite finds a fence with the flaw that it looks for."""

from functools import partial

import pytest

from tests.fences import test_conformance as suite

ONLY_LOOKS = [
    ('db.execute(INSERT, [asked["attempt"], False])', "pass"),
    ("db.fetchone()", 'db.fetchone() or (False, "{}")'),
]
SWALLOWS = 'with __import__("contextlib").suppress(Exception): nested.driver.commit()'
UPSERT = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, true) ON CONFLICT (id) DO UPDATE SET response = $2"
LOST = suite.test_no_work_is_done_after_the_connection_is_lost
DEADLOCK = suite.test_no_work_is_done_after_a_deadlock_has_ended_the_transaction
JOB = suite.test_a_job_is_sent_only_after_the_commit

# By what is wrong with it: the case that must fail, the stack, and the edits to its fence.
WRONG = {
    "saves no cookies": (
        suite.test_the_same_request_makes_an_order_each_time_and_its_response_is_saved,
        "django", [("in response.cookies.values()", "in ()")],
    ),
    "only looks, in fence test": (
        suite.test_it_passes_the_fence_test_and_has_as_many_orders_as_that_says, "django", ONLY_LOOKS,
    ),
    "lets a handler commit": (
        suite.test_each_handler_does_the_same_with_a_key_as_without_or_fails_loudly,
        "django", [("if ENDS.search(text):", "if False:")],
    ),
    "lets a handler ignore its refusal": (
        suite.test_each_handler_does_the_same_with_a_key_as_without_or_fails_loudly,
        "django", [("elif nested.refusal:", "elif False:")],
    ),
    "lets a procedure commit": (
        suite.test_a_procedure_cannot_commit_half_of_the_work, "go-mariadb", [("CALL|", "")],
    ),
    "reads an old snapshot": (
        suite.test_a_handler_sees_what_others_have_committed_since_its_first_read,
        "laravel-mariadb", [("$this->avoidAnOldSnapshot($pdo);", "")],
    ),
    "always echoes": (
        suite.test_a_success_whose_work_has_all_gone_round_the_fence_marks_the_route,
        "django", [("if nested.used or", "if True or")],
    ),
    "ignores a failed commit": (
        suite.test_a_commit_that_fails_is_never_a_2xx, "django", [("nested.driver.commit()", SWALLOWS)],
    ),
    "shuts out no late attempt": (suite.test_an_attempt_that_was_settled_first_changes_nothing, "django", ONLY_LOOKS),
    "waits for no open attempt": (
        partial(suite.test_a_question_between_two_of_a_handlers_transactions_waits_for_its_response, how="early"),
        "django", ONLY_LOOKS,
    ),
    "loses a race": (suite.test_the_fence_is_right_whoever_wins_a_race_of_four, "django", ONLY_LOOKS),
    "takes read locks": (
        suite.test_serializable_handlers_do_not_fail_each_other,
        "express", [(UPSERT, "UPDATE oncegate_attempts SET response = $2 WHERE id = $1")],
    ),
    "takes any token": (
        suite.test_it_answers_only_the_gateway_and_only_for_what_it_fences,
        "django", [("if not token or not", "if not token and not")],
    ),
    "cleans up too soon": (
        suite.test_the_clean_up_keeps_what_may_still_be_asked_about, "django", [("'60 days'", "'30 days'")],
    ),
    "lets Laravel reconnect": (partial(LOST, how="early"), "laravel", [("$wanted == $name", "false")]),
    "lets an action reconnect": (
        partial(LOST, how="reconnect"),
        "rails", [("raise(KEEP_THE_CONNECTION)", "super"), ("transaction_status == PG::PQTRANS_IDLE", "false")],
    ),
    "goes on after a deadlock, in Go": (DEADLOCK, "go-mariadb", [("err != nil && !a.postgres &&", "false &&")]),
    "goes on after a deadlock, in Laravel": (
        DEADLOCK, "laravel-mariadb", [("$this->real->inTransaction() or", "true or")],
    ),
    "runs hooks early": (JOB, "django", [('"on_commit", ', "")]),
    "sends Active Job's jobs early": (JOB, "rails", [("prepend Jobs", "")]),
    "sends Laravel's jobs early": (JOB, "laravel", [("$this->holdJobsBack($name);", "")]),
}  # fmt: skip


def function_of(case):
    return getattr(case, "func", case)


def test_every_case_has_a_wrong_fence():
    cases = {name for name in vars(suite) if name.startswith("test_")}
    assert {function_of(case).__name__ for case, _, _ in WRONG.values()} == cases


@pytest.mark.parametrize("flaw", WRONG)
def test_the_suite_finds_a_fence_that(flaw, open_shop, request):
    case, kind, edits = WRONG[flaw]
    shop, code = open_shop(kind, *edits), function_of(case).__code__
    fixtures = [request.getfixturevalue(name) for name in code.co_varnames[1 : code.co_argcount] if name != "how"]
    with pytest.raises(AssertionError):
        case(shop, *fixtures)
