# For `promtool test rules`: the page for a blocked cluster, at the chart's scrape interval.
rule_files: [../../../charts/webhook-guard/files/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a power loss pages once within two minutes, holds through the controllers' back-off, and ends with a success
    interval: 30s
    input_series:
      - {series: 'webhook_guard_build_info{job="g",instance="1"}', values: 1x9 stale _x48 1x30}
      - {series: 'webhook_guard_covered{job="g",instance="1",name="a.example.com"}', values: 1x9 stale}
      - {series: 'up{job="g",instance="1"}', values: 1x9 0x49 1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="a.example.com"}', values: _x10 13 14 15x2 16x4 17x10 18x60}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="b.example.com"}', values: _x10 13 14 15x2 16x4 17x10 18x60}
      - {series: 'apiserver_admission_webhook_request_total{code="200",name="a.example.com"}', values: _x56 1x30}
      - {series: 'apiserver_admission_webhook_request_total{code="200",name="b.example.com"}', values: _x57 1x30}
    promql_expr_test:
      - expr: &Blocked sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardClusterBlocked",alertstate="firing"})
        eval_time: 5m30s
      - {expr: *Blocked, eval_time: 6m, exp_samples: [{labels: '{severity="critical"}', value: 1}]}
      - {expr: *Blocked, eval_time: 30m}
      - expr: &Fired sum by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 44m
        exp_samples: [{labels: '{alertname="WebhookGuardClusterBlocked"}', value: 45}]
    alert_rule_test:
      - alertname: WebhookGuardClusterBlocked
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The cluster cannot heal by itself, since a broken admission webhook is refusing requests.
              description: >-
                The apiserver cannot call a.example.com, b.example.com, and no guard covers that,
                so the pods that would bring it back may be refused too. Run `webhook-guard rescue --broken` now. It lets
                critical requests (kube-system, the CNI, nodes) through, keeps tenants blocked, and needs nothing
                running in the cluster. Then run `webhook-guard status --cluster` to see what is left to mend.

  - name: the guard's own view pages with no metrics of the apiserver's, and silences only its own cluster
    interval: 30s
    input_series:
      - {series: 'webhook_guard_build_info{cluster="ring"}', values: 1x30}
      - {series: 'webhook_guard_backend_healthy{cluster="ring",route="a/validating/a"}', values: 0x30}
      - {series: 'webhook_guard_refusing{cluster="ring",route="a/validating/a",name="a"}', values: 1x30}
      - {series: 'webhook_guard_covered{cluster="ring",route="a/validating/a",name="a"}', values: 0x30}
      - {series: 'webhook_guard_cycle{cluster="ring",configuration="a"}', values: 1x30}
      - {series: 'webhook_guard_backend_healthy{cluster="covered",route="a/validating/a"}', values: 0x30}
      - {series: 'webhook_guard_refusing{cluster="covered",route="a/validating/a",name="a"}', values: 1x30}
      - {series: 'webhook_guard_covered{cluster="covered",route="a/validating/a",name="a"}', values: 1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",cluster="covered",name="a"}', values: 0+5x30}
    promql_expr_test:
      - expr: sum by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="WebhookGuardClusterBlocked",cluster="ring"}', value: 1}
          - {labels: '{alertname="WebhookGuardWebhookDown",cluster="covered"}', value: 1}

  - name: a blip, an old count, a denial, a webhook that also answers, a test call and a static route do not page
    interval: 30s
    input_series:
      - {series: 'webhook_guard_build_info', values: 1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="blip"}', values: _x5 9x25}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="old"}', values: 9x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="no_error",name="strict"}', values: 0+1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="answers"}', values: 0+1x30}
      - {series: 'apiserver_admission_webhook_request_total{code="200",name="answers"}', values: 0+1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",name="abc.witness.webhook-guard"}', values: 0+1x30}
      - {series: 'apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error",cluster="sidecar",name="a"}', values: 0+1x30}
      - {series: 'webhook_guard_refusing{cluster="sidecar",route="default"}', values: 1x30}
    promql_expr_test:
      - {expr: *Fired, eval_time: 15m}
