# Prometheus rules for webhook-guard. Load this file as it is, or set prometheusRule.enabled.
# Each alert has an entry in docs/runbook.md. One incident pages once: replicas are folded together, of
# the routes that share a fault only the first is named, and while the cluster is blocked, and for five
# minutes after, the alerts that follow from that stay quiet.
groups:
  - name: webhook-guard
    rules:
      # By the apiserver's own counts, which need no guard: a call has failed within the last minute, and
      # none has succeeded. A controller that is refused waits up to 17 minutes to try again, so once the
      # alert fires, it holds until a call succeeds. increase() would miss a series' first count.
      - record: webhook_guard:apiserver_refusing
        expr: |-
          group by (cluster, name) (
            apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error", name!~".*[.]webhook-guard"}
              unless apiserver_admission_webhook_rejection_count == apiserver_admission_webhook_rejection_count offset 1m
            or (
              apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error"}
                unless apiserver_admission_webhook_rejection_count == apiserver_admission_webhook_rejection_count offset 20m
            )
              and on (cluster, name) webhook_guard:apiserver_refusing
              and on (cluster) ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}
          )
          unless on (cluster, name) (
            apiserver_admission_webhook_request_total{code="200"}
              unless apiserver_admission_webhook_request_total{code="200"} == apiserver_admission_webhook_request_total offset 1m
          )

      # A static route does not know its entry's name, so while one is down, it is taken for the one that refuses.
      - record: webhook_guard:blocking
        expr: |-
          group by (cluster, name) (
            webhook_guard_refusing == 1 and webhook_guard_covered == 0
            or webhook_guard:apiserver_refusing
              unless on (cluster, name) webhook_guard_covered == 1
              unless on (cluster) webhook_guard_refusing{route!~".*/.*"} == 1
          )

      - alert: WebhookGuardClusterBlocked
        expr: count by (cluster) (webhook_guard:blocking)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The cluster{{ with $labels.cluster }} "{{ . }}"{{ end }} cannot heal by itself, since a broken admission webhook is refusing requests.
          description: >-
            The apiserver cannot call
            {{ range $index, $webhook := printf "webhook_guard:blocking{cluster=%q}" $labels.cluster | query | sortByLabel "name" }}{{ if $index }}, {{ end }}{{ $webhook.Labels.name }}{{ end }},
            and no guard covers that, so the pods that would bring it back may be refused too.
            Run `webhook-guard rescue --broken` now. It lets critical requests (kube-system, the CNI, nodes)
            through, keeps tenants blocked, and needs nothing running in the cluster. Then run
            `webhook-guard status --cluster` to see what is left to mend.

      - alert: WebhookGuardCertificateMismatch
        expr: >-
          min by (cluster, namespace, job, route, side) (webhook_guard_certificate_trusted) == 0
          unless on (cluster, namespace, job, route, side) webhook_guard_same_cause
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The apiserver does not trust the certificate of {{ if eq $labels.side "guard" }}the guard, in front of {{ end }}the webhook "{{ reReplaceAll "/.*" "" $labels.route }}".
          description: >-
            {{ if eq $labels.side "guard" }}Requests that are sent to the guard fail, or skip the webhook.
            Put the CA that signed it in the caBundle.{{ else }}Tenants' requests that need the webhook are refused.
            Run `webhook-guard repair {{ reReplaceAll "/.*" "" $labels.route }}`. It adds the CA that signed the
            certificate to the caBundle, or restarts a pod that still serves an old one.{{ end }}
            `webhook-guard status --cluster` names the cause, and says whether critical requests get through.

      - alert: WebhookGuardWebhookDown
        expr: >-
          group by (cluster, namespace, job, route) (
          webhook_guard_backend_healthy == 0
          unless on (cluster, namespace, job, route) webhook_guard_apiserver_view{state="alone"}
          or webhook_guard_apiserver_view{state="unreachable"})
          unless on (cluster, namespace, job, route) webhook_guard_certificate_trusted{side="backend"} == 0
          unless on (cluster, namespace, job, route) webhook_guard_same_cause{side="backend"}
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The webhook "{{ reReplaceAll "/.*" "" $labels.route }}" is down.
          description: >-
            Tenants' requests that need it meet its failurePolicy, which as a rule refuses them.
            `webhook-guard status --cluster` names the cause, and says whether critical requests get through.

      # In a central Prometheus, other clusters' guards would hide the one that is gone.
      - alert: WebhookGuardAbsent
        expr: >-
          ((group by (cluster) (last_over_time(webhook_guard_build_info[1d])) unless on (cluster) webhook_guard_build_info)
          or on () absent(webhook_guard_build_info))
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus sees no webhook-guard{{ with $labels.cluster }} in {{ . }}{{ end }}.
          description: >-
            Either no guard runs or none is scraped, so most of its other alerts cannot fire.
            `webhook-guard status --cluster` says which, and whether a webhook is blocking the cluster.

      - alert: WebhookGuardUnreachable
        expr: >-
          min by (cluster, namespace, job) (webhook_guard_reachable) == 0
          unless on (cluster, namespace, job) webhook_guard_certificate_trusted{side="guard"} == 0
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An apiserver cannot call the guard.
          description: >-
            Bypasses are not recorded, and in the mode split, critical requests skip even healthy webhooks.
            Check the path from the control plane to the guard's port. `webhook-guard status --cluster` has the error.

      # As in `doctor`: two weeks, but a short-lived certificate counts only once its renewal is overdue.
      - alert: WebhookGuardCertificateExpiring
        expr: >-
          min by (cluster, namespace, job, route, side) (webhook_guard_certificate_expiry_timestamp_seconds)
          - time() < 14 * 86400
          unless min by (cluster, namespace, job, route, side) (webhook_guard_certificate_renewal_timestamp_seconds) > time()
          unless on (cluster, namespace, job, route, side) webhook_guard_certificate_trusted == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.side }} certificate of {{ $labels.route }} is due for renewal.
          description: Renew it, or the CA above it. `webhook-guard status --cluster --verbose` shows the date.

      - alert: WebhookGuardCertificateHeldBack
        expr: max by (cluster, namespace, job) (webhook_guard_certificate_held_back) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot start serving its new certificate.
          description: Add the new CA to the caBundle. A guard that restarts no longer has the old certificate.

      # A webhook that is down as a whole has its own alert.
      - alert: WebhookGuardCallsFailing
        expr: >-
          group by (cluster, namespace, job, route)
          (webhook_guard_apiserver_view{state="failing"} or webhook_guard_endpoint_healthy == 0)
          unless on (cluster, namespace, job, route) webhook_guard_backend_healthy == 0
          unless on (cluster, namespace, job, route) webhook_guard_certificate_trusted{side="backend"} == 0
          unless on (cluster, namespace, job, route) webhook_guard_same_cause{side="backend"}
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some calls to the webhook "{{ reReplaceAll "/.*" "" $labels.route }}" keep failing.
          description: >-
            One of its pods is down, or it hangs or answers with errors. `webhook-guard status --cluster`
            says which, and names the pod.

      # Without `state`, so that moving between these states does not restart the wait. An owner that
      # removes the protection does so in rounds, with pauses between.
      - alert: WebhookGuardProtectionMissing
        expr: >-
          group by (cluster, namespace, job, configuration) (
          webhook_guard_protected{state!~"protected|observed"} == 1
          or max_over_time(webhook_guard_protected{state="contested"}[15m]) == 1
          or webhook_guard_cycle == 1)
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook {{ $labels.configuration }} is not fully protected.
          description: Its next outage can deadlock the cluster. `webhook-guard status --cluster` says why, and what to change.

      # The apiserver makes its series at the first failure, and increase() would miss that one.
      - alert: WebhookGuardBypassing
        expr: |-
          group by (cluster) (
            increase(webhook_guard_requests_total{outcome=~"bypassed|overridden"}[10m]) > 0
            or min_over_time(webhook_guard_rechecks_lost[5m]) > 0
            or increase(apiserver_admission_webhook_fail_open_count{name=~"webhook-guard(-start|-leases|-nodes)?[.].+"}[10m]) > 0
            or (
              apiserver_admission_webhook_fail_open_count{name=~"webhook-guard(-start|-leases|-nodes)?[.].+"}
              unless last_over_time(apiserver_admission_webhook_fail_open_count[1h] offset 10m)
              and on (cluster, job, instance) up offset 10m == 1
            )
          )
        labels: {severity: warning}
        annotations:
          summary: Critical requests were admitted without a webhook's consent.
          description: Once the webhook is back, `webhook-guard report --recheck` says whether any of them needs a person.

      - alert: WebhookGuardRecheckDenied
        expr: >-
          sum by (cluster, namespace, job, route)
          (increase(webhook_guard_rechecks_total{result="denied"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook "{{ reReplaceAll "/.*" "" $labels.route }}" would have denied a request that bypassed it.
          description: The object may still be in the cluster. `webhook-guard report` names it; mend or delete it.

      - alert: WebhookGuardDenialLoop
        expr: max by (cluster, namespace, job, route) (webhook_guard_denial_loops) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A controller keeps getting the same denial from the webhook "{{ reReplaceAll "/.*" "" $labels.route }}".
          description: Its work is stuck, and the guard does not bypass denials. `webhook-guard status --cluster` names the object.

      - alert: WebhookGuardShedding
        expr: >-
          sum by (cluster, namespace, job, route, lane)
          (increase(webhook_guard_shed_requests_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The guard refused {{ $labels.lane }} requests on {{ $labels.route }} for lack of capacity.
          description: The critical ones may have skipped the webhook. See whether the webhook is slow, or raise `limits`.

      # Finds the guard's targets by what they have exported, whatever their job is called. If no replica
      # is left, WebhookGuardAbsent says so.
      - alert: WebhookGuardInstanceDown
        expr: >-
          up == 0 and on (cluster, job, instance) last_over_time(webhook_guard_build_info[1d])
          and on (cluster) webhook_guard_build_info
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard at {{ $labels.instance }} does not answer.
          description: Critical requests that are sent to it skip the webhook. Look at its pod and its node.

      - alert: WebhookGuardRecordNotSaved
        expr: >-
          min by (cluster, namespace, job) (webhook_guard_record_saved) == 0
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot write its record of bypasses.
          description: If its pod goes, only its log has them. `webhook-guard status`, run in that pod, says why.

      - alert: WebhookGuardConfigInvalid
        expr: min by (cluster, namespace, job) (webhook_guard_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot use its config, or a file that it names.
          description: It runs on the last good one, and would not survive a restart. `webhook-guard status --cluster` names the key.

      # During an outage its errors only repeat the page.
      - alert: WebhookGuardDoctorError
        expr: >-
          max by (cluster, code, kind, name) (webhook_guard_findings{severity="error"}) > 0
          unless on (cluster) webhook_guard_refusing == 1
          unless on (cluster) last_over_time(ALERTS{alertname="WebhookGuardClusterBlocked", alertstate="firing"}[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} has the error {{ $labels.code }}."
          description: "`webhook-guard doctor` explains it and gives the cure."
