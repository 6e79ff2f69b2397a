# Prometheus rules for webhook-guard. Load this file as it is, or set prometheusRule.enabled.
# Each alert has an entry in docs/runbook.md. One cause pages once: replicas are folded together, and of
# the routes that share a fault, only the first is named.
groups:
  - name: webhook-guard
    rules:
      - alert: WebhookGuardCertificateMismatch
        expr: >-
          min by (cluster, namespace, job, route, side) (webhook_guard_certificate_trusted) == 0
          unless on (cluster, namespace, job, route, side) webhook_guard_same_cause
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.side }} certificate of {{ $labels.route }} is not trusted.
          description: >-
            {{ if eq $labels.side "guard" }}The guard{{ else }}The webhook{{ end }} serves a certificate
            that its caller's caBundle rejects. Put the CA that signed it in the caBundle, or restart
            the pod if it still serves an old one. `webhook-guard status` names the cause and the cure.

      # As in `doctor`: two weeks, but a short-lived certificate counts only once its renewal is overdue.
      - alert: WebhookGuardCertificateExpiring
        expr: >-
          min by (cluster, namespace, job, route, side) (webhook_guard_certificate_expiry_timestamp_seconds)
          - time() < 14 * 86400
          unless min by (cluster, namespace, job, route, side) (webhook_guard_certificate_renewal_timestamp_seconds) > time()
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.side }} certificate of {{ $labels.route }} is due for renewal.
          description: Renew it, or the CA above it. `webhook-guard status` shows the date.

      - alert: WebhookGuardCertificateHeldBack
        expr: max by (cluster, namespace, job) (webhook_guard_certificate_held_back) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot start serving its new certificate.
          description: Add the new CA to the caBundle. A guard that restarts no longer has the old certificate.

      - alert: WebhookGuardWebhookDown
        expr: >-
          min by (cluster, namespace, job, route) (webhook_guard_backend_healthy) == 0
          unless on (cluster, namespace, job, route) webhook_guard_apiserver_view{state="alone"}
          unless on (cluster, namespace, job, route) webhook_guard_certificate_trusted{side="backend"} == 0
          unless on (cluster, namespace, job, route) webhook_guard_same_cause{side="backend"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The webhook behind {{ $labels.route }} is down.
          description: Ordinary requests meet its failurePolicy. `webhook-guard status` names the cause.

      # Where the guard finds the webhook down too, that alert speaks for both.
      - alert: WebhookGuardApiserverCannotCall
        expr: >-
          max by (cluster, namespace, job, route) (webhook_guard_apiserver_view{state="unreachable"})
          unless on (cluster, namespace, job, route) webhook_guard_backend_healthy == 0
          unless on (cluster, namespace, job, route) webhook_guard_certificate_trusted{side="backend"} == 0
          unless on (cluster, namespace, job, route) webhook_guard_same_cause{side="backend"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The apiserver cannot call {{ $labels.route }}.
          description: Requests that need it fail. `webhook-guard status` has the apiserver's own error.

      - alert: WebhookGuardCallsFailing
        expr: >-
          max by (cluster, namespace, job, route) (webhook_guard_apiserver_view{state="failing"})
          unless on (cluster, namespace, job, route) webhook_guard_backend_healthy == 0
          unless on (cluster, namespace, job, route) webhook_guard_certificate_trusted{side="backend"} == 0
          unless on (cluster, namespace, job, route) webhook_guard_same_cause{side="backend"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The apiserver's calls to {{ $labels.route }} keep failing, though it shakes hands.
          description: It may hang or answer with errors. A caller's own short timeout can cause this too.

      # It needs no guard, and so also covers a webhook that none watches. The guard's own dry runs are left out.
      - alert: WebhookGuardApiserverRefusing
        expr: >-
          sum by (cluster, name) (increase(apiserver_admission_webhook_rejection_count{
          error_type="calling_webhook_error", name!~".*[.]webhook-guard"}[5m])) > 0
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: The apiserver keeps refusing requests, since it cannot call {{ $labels.name }}.
          description: This is the apiserver's own count. `webhook-guard doctor` names the cause.

      - alert: WebhookGuardEngaged
        expr: max by (cluster, namespace, job, configuration) (webhook_guard_engaged) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Standby has been engaged on {{ $labels.configuration }} for five minutes.
          description: Its critical requests go through the guard. `webhook-guard status` names the fault.

      - alert: WebhookGuardFallback
        expr: max by (cluster, namespace, job, configuration, reason) (webhook_guard_fallback{reason!="contested"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The protection of {{ $labels.configuration }} is limited: {{ $labels.reason }}."
          description: It is on standby, whatever its mode. `webhook-guard status` says what is limited, and how to lift that.

      - alert: WebhookGuardCycle
        expr: max by (cluster, namespace, job, configuration) (webhook_guard_cycle) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.configuration }} and another webhook gate each other's pods."
          description: "If they go down together, the guard will not bring them back. `webhook-guard status` prints the values to add."

      - alert: WebhookGuardEndpointDown
        expr: >-
          min by (cluster, namespace, job, route, address) (webhook_guard_endpoint_healthy) == 0
          and on (cluster, namespace, job, route) webhook_guard_backend_healthy == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.address }} of {{ $labels.route }} is down, and others are up.
          description: The apiserver's own calls may still go there. `webhook-guard status` names the pod and the cause.

      - alert: WebhookGuardShedding
        expr: >-
          sum by (cluster, namespace, job, route, lane)
          (increase(webhook_guard_shed_requests_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The guard refused {{ $labels.lane }} requests on {{ $labels.route }} for lack of capacity.
          description: Behind a twin they skipped the webhook. See whether the webhook is slow, or raise `limits`.

      - alert: WebhookGuardBypassing
        expr: >-
          sum by (cluster, namespace, job, route, outcome)
          (increase(webhook_guard_requests_total{outcome=~"bypassed|overridden"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests were {{ $labels.outcome }} on {{ $labels.route }}.
          description: They were admitted without the webhook's consent. `webhook-guard report` lists them.

      - alert: WebhookGuardRecheckDenied
        expr: >-
          sum by (cluster, namespace, job, route)
          (increase(webhook_guard_rechecks_total{result="denied"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook behind {{ $labels.route }} would have denied a bypassed request.
          description: The object is in the cluster. `webhook-guard report` names it; mend or delete it.

      - alert: WebhookGuardRechecksLost
        expr: max by (cluster, namespace, job) (webhook_guard_rechecks_lost) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Objects that bypassed a webhook were never rechecked, since the replica that held them stopped.
          description: Once the webhook is back, run `webhook-guard report --recheck`.

      - alert: WebhookGuardRecordNotSaved
        expr: min by (cluster, namespace, job) (webhook_guard_record_saved) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot write its record.
          description: If its pod goes, only its log has the bypasses. `webhook-guard status`, run in that pod, says why.

      - alert: WebhookGuardDenialLoop
        expr: max by (cluster, namespace, job, route) (webhook_guard_denial_loops) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A controller keeps getting the same denial from {{ $labels.route }}.
          description: Its work is stuck, and the guard does not bypass denials. `webhook-guard status` shows the denial.

      # In a central Prometheus, other clusters' guards would hide the one that is gone.
      - alert: WebhookGuardAbsent
        expr: >-
          (group by (cluster) (last_over_time(webhook_guard_build_info[1d])) unless on (cluster) webhook_guard_build_info)
          or on () absent(webhook_guard_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus sees no webhook-guard{{ with $labels.cluster }} in {{ . }}{{ end }}.
          description: Either no guard runs or none is scraped, so its other alerts cannot fire.

      # Finds the guard's targets by what they have exported, whatever their job is called.
      - alert: WebhookGuardInstanceDown
        expr: up == 0 and on (cluster, job, instance) last_over_time(webhook_guard_build_info[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard at {{ $labels.instance }} does not answer.
          description: Critical requests that are sent to it skip the webhook. Look at its pod and its node.

      - alert: WebhookGuardUnreachable
        expr: >-
          min by (cluster, namespace, job) (webhook_guard_reachable) == 0
          unless on (cluster, namespace, job) webhook_guard_certificate_trusted{side="guard"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An apiserver cannot call the guard.
          description: Bypasses are not recorded, and under split critical requests skip even healthy webhooks. Check the path to the guard's port.

      # The apiserver makes this series at the first failure, and increase() would miss that one.
      - alert: WebhookGuardFailingOpen
        expr: |-
          sum by (cluster, name) (
            increase(apiserver_admission_webhook_fail_open_count{name=~"webhook-guard(-start|-leases|-nodes)?[.].+"}[10m]) > 0
            or (
              apiserver_admission_webhook_fail_open_count{name=~"webhook-guard(-start|-leases|-nodes)?[.].+"}
              unless last_over_time(apiserver_admission_webhook_fail_open_count[1h] offset 10m)
              and on (cluster, job, instance) up offset 10m == 1
            )
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: The apiserver is failing open on the twin entry {{ $labels.name }}.
          description: Critical requests were admitted without reaching the guard. Only the audit log lists them.

      # Without `state`, so that moving between these states does not restart the wait.
      - alert: WebhookGuardProtectionMissing
        expr: >-
          max by (cluster, namespace, job, configuration)
          (webhook_guard_protected{state!~"protected|partial|observed|contested"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.configuration }} is not protected."
          description: Its next outage can deadlock the cluster. `webhook-guard status` says why.

      - alert: WebhookGuardProtectionContested
        expr: >-
          max by (cluster, namespace, job, configuration)
          (max_over_time(webhook_guard_protected{state="contested"}[15m])) == 1
        labels: {severity: warning}
        annotations:
          summary: The owner of {{ $labels.configuration }} keeps removing its protection.
          description: It is on standby, and its lifeline may be missing. Have the owner ship what `webhook-guard render {{ $labels.configuration }}` prints.

      - alert: WebhookGuardConfigInvalid
        expr: min by (cluster, namespace, job) (webhook_guard_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot use its config, or a file that it names.
          description: It runs on the last good one, and would not survive a restart. `webhook-guard status` names the key.

      - alert: WebhookGuardDoctorError
        expr: max by (cluster, code, kind, name) (webhook_guard_findings{severity="error"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} has the error {{ $labels.code }}."
          description: "`webhook-guard doctor` explains it and gives the cure."

      - alert: WebhookGuardDoctorWarning
        expr: max by (cluster, code, kind, name) (webhook_guard_findings{severity="warning"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} has the warning {{ $labels.code }}."
          description: "`webhook-guard doctor` explains it and gives the cure."
