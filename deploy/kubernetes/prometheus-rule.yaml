# `make docs` writes this from ../prometheus/alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: oncegate
spec:
  # `critical` is worth a page; `warning` can wait for the morning.
  # The label `namespace` keeps deployments apart. Kubernetes adds it; elsewhere, give it to the targets yourself.
  groups:
    - name: oncegate
      rules:
        - alert: OncegateDown
          # The second line is for a deployment whose targets have all gone.
          expr: |
            max by (job, namespace) (up{job="oncegate"}) == 0
              or (max by (job, namespace) (max_over_time(up{job="oncegate"}[1h])) unless max by (job, namespace) (up{job="oncegate"}))
              or absent_over_time(up{job="oncegate"}[1h])
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No gateway answers Prometheus
            runbook: docs/runbook.md#oncegatedown

        - alert: OncegateStoreDown
          expr: min by (job, namespace, instance) (oncegate_store_up) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The store is down, and keyed requests get 503
            runbook: docs/runbook.md#oncegatestoredown

        - alert: OncegateStoreNearlyFull
          expr: max by (job, namespace) (oncegate_store_fullness) >= 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The store is over 80% full
            runbook: docs/runbook.md#oncegatestorenearlyfull

        - alert: OncegateStoreReplicaLost
          expr: max by (job, namespace) (oncegate_store_replicas_missing) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Redis has lost a replica, so the next failure may stop all new keys
            runbook: docs/runbook.md#oncegatestorereplicalost

        - alert: OncegateStoreLostKeys
          expr: max by (job, namespace, how) (increase(oncegate_store_losses_total[1h])) > 0
          labels: {severity: critical}
          annotations:
            summary: The store has lost keys, whose retries will run again
            runbook: docs/runbook.md#oncegatestorelostkeys

        - alert: OncegateRefusingRequests
          expr: |
            sum by (job, namespace) (rate(oncegate_requests_total{outcome=~"store_unavailable|auth_unavailable|overloaded|internal_error"}[2m]))
              / sum by (job, namespace) (rate(oncegate_requests_total{outcome!="passed"}[2m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The gateway itself fails over 5% of keyed requests
            runbook: docs/runbook.md#oncegaterefusingrequests

        - alert: OncegateCallersRefused
          # A few refusals on a quiet route are no pattern.
          expr: |
            sum by (job, namespace, route) (rate(oncegate_requests_total{outcome=~"caller_changed|caller_unverified"}[5m]))
              / sum by (job, namespace, route) (rate(oncegate_requests_total{outcome!="passed"}[5m])) > 0.5
              and sum by (job, namespace, route) (increase(oncegate_requests_total{outcome=~"caller_changed|caller_unverified"}[5m])) >= 10
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Most keyed requests on a route are refused, because their callers are not recognised
            runbook: docs/runbook.md#oncegatecallersrefused

        - alert: OncegateUnknownKeysSurge
          # Every gateway reports the same store, so max and not sum.
          expr: max by (job, namespace) (oncegate_stuck_keys - min_over_time(oncegate_stuck_keys[15m])) >= 20
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Many requests have ended with nobody knowing whether they ran
            runbook: docs/runbook.md#oncegateunknownkeyssurge

        - alert: OncegateUnknownKeys
          expr: max by (job, namespace) (oncegate_stuck_keys) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: A key waits for a person to say whether its request ran
            runbook: docs/runbook.md#oncegateunknownkeys

        - alert: OncegateSettlingFails
          expr: |
            sum by (job, namespace, by) (rate(oncegate_settle_errors_total[6m])) > 0
              unless sum by (job, namespace, by) (rate(oncegate_settled_total[6m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A fence or a look-up gives no usable answer
            runbook: docs/runbook.md#oncegatesettlingfails

        - alert: OncegateUnfencedRoute
          expr: max by (job, namespace) (oncegate_unfenced_routes) > 0
          labels: {severity: critical}
          annotations:
            summary: A route's fence denies work that was done
            runbook: docs/runbook.md#oncegateunfencedroute

        - alert: OncegatePendingWrites
          expr: oncegate_pending_writes > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Responses are held only in a gateway's memory
            runbook: docs/runbook.md#oncegatependingwrites

        - alert: OncegateUpstreamFailing
          expr: |
            sum by (job, namespace, route) (rate(oncegate_requests_total{outcome=~"upstream_unreachable|upstream_timeout"}[5m]))
              / sum by (job, namespace, route) (rate(oncegate_requests_total[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of a route's requests get no answer from its upstream
            runbook: docs/runbook.md#oncegateupstreamfailing

        - alert: OncegateInstanceDown
          expr: min by (job, namespace, peer) (oncegate_peer_up) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: An instance of an upstream stays down, which clients may not notice
            runbook: docs/runbook.md#oncegateinstancedown

        - alert: OncegateUpstreamErrors
          expr: |
            sum by (job, namespace, route) (rate(oncegate_responses_total{class="5xx"}[5m]))
              / sum by (job, namespace, route) (rate(oncegate_responses_total[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The upstream answers over 5% of a route's requests with a 5xx
            runbook: docs/runbook.md#oncegateupstreamerrors

        - alert: OncegateSlow
          expr: histogram_quantile(0.99, sum by (job, namespace, le) (rate(oncegate_overhead_seconds_bucket[5m]))) > 0.25
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The gateway adds over 250 ms at the 99th percentile
            runbook: docs/runbook.md#oncegateslow

        - alert: OncegateWorkersDying
          expr: increase(oncegate_worker_restarts_total[30m]) >= 3
          labels: {severity: warning}
          annotations:
            summary: Workers keep dying
            runbook: docs/runbook.md#oncegateworkersdying

        - alert: OncegateReloadFailed
          expr: oncegate_config_last_reload_successful == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The config file has a mistake, and the next start would fail
            runbook: docs/runbook.md#oncegatereloadfailed
