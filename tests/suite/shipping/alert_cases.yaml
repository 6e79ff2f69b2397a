# For `promtool test rules`. Samples are a minute apart. A check with no exp_samples expects quiet.
rule_files: [../../../charts/webhook-guard/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a mismatch on either side pages once for all replicas; a blip and a trusted chain do not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_certificate_trusted{route="a",side="backend",instance="1"}', values: 1 0x5 1x5}
      - {series: 'webhook_guard_certificate_trusted{route="a",side="backend",instance="2"}', values: 1 0x5 1x5}
      - {series: 'webhook_guard_certificate_trusted{route="a",side="guard"}', values: 1x12}
      - {series: 'webhook_guard_certificate_trusted{route="b",side="guard"}', values: 1 0x5 1x5}
      - {series: 'webhook_guard_certificate_trusted{route="blip",side="guard"}', values: 1 1 0 1x9}
    promql_expr_test:
      - expr: &CertificateMismatch sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardCertificateMismatch",alertstate="firing"})
        eval_time: 1m
      - expr: *CertificateMismatch
        eval_time: 2m
        exp_samples:
          - {labels: '{route="a",severity="critical",side="backend"}', value: 1}
          - {labels: '{route="b",severity="critical",side="guard"}', value: 1}
      - {expr: *CertificateMismatch, eval_time: 8m}

  - name: a certificate with 13 days left warns until it is renewed; one with 15 does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_certificate_expiry_timestamp_seconds{route="a",side="backend"}', values: 1123200x20 7776000x10}
      - {series: 'webhook_guard_certificate_expiry_timestamp_seconds{route="a",side="guard"}', values: 1296000x30}
      - {series: 'webhook_guard_certificate_renewal_timestamp_seconds{route="a",side="backend"}', values: 0x20 6566400x10}
      - {series: 'webhook_guard_certificate_expiry_timestamp_seconds{route="for-a-day",side="backend"}', values: 86400x30}
      - {series: 'webhook_guard_certificate_renewal_timestamp_seconds{route="for-a-day",side="backend"}', values: 60480x30}
    promql_expr_test:
      - expr: &CertificateExpiring sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardCertificateExpiring",alertstate="firing"})
        eval_time: 10m
      - expr: *CertificateExpiring
        eval_time: 16m
        exp_samples:
          - {labels: '{route="a",severity="warning",side="backend"}', value: 1}
      - {expr: *CertificateExpiring, eval_time: 25m}

  - name: a certificate that stays held back warns; an ordinary rotation does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_certificate_held_back{job="stuck"}', values: 1x20}
      - {series: 'webhook_guard_certificate_held_back{job="rotating"}', values: 1x5 0x15}
    promql_expr_test:
      - expr: &CertificateHeldBack sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardCertificateHeldBack",alertstate="firing"})
        eval_time: 5m
      - expr: *CertificateHeldBack
        eval_time: 16m
        exp_samples:
          - {labels: '{job="stuck",severity="warning"}', value: 1}

  - name: a webhook that any replica cannot reach pages; a restart does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_backend_healthy{route="a",instance="1"}', values: 1x10}
      - {series: 'webhook_guard_backend_healthy{route="a",instance="2"}', values: 1 0x5 1x4}
      - {series: 'webhook_guard_backend_healthy{route="restarting"}', values: 1 1 0 0 1x6}
    promql_expr_test:
      - expr: &WebhookDown sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardWebhookDown",alertstate="firing"})
        eval_time: 2m
      - expr: *WebhookDown
        eval_time: 3m
        exp_samples:
          - {labels: '{route="a",severity="critical"}', value: 1}
      - {expr: *WebhookDown, eval_time: 8m}

  - name: one bypass or override warns for ten minutes; other outcomes do not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_requests_total{cluster="a",outcome="bypassed"}', values: 0x4 1x20}
      - {series: 'webhook_guard_requests_total{cluster="b",outcome="overridden"}', values: 0x4 1x20}
      - {series: 'webhook_guard_requests_total{cluster="c",outcome="failed"}', values: 0+5x25}
      - {series: 'webhook_guard_requests_total{cluster="restarted",outcome="bypassed"}', values: 7x4 0x20}
    promql_expr_test:
      - expr: &Bypassing sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardBypassing",alertstate="firing"})
        eval_time: 4m
      - expr: *Bypassing
        eval_time: 6m
        exp_samples:
          - {labels: '{cluster="a",severity="warning"}', value: 1}
          - {labels: '{cluster="b",severity="warning"}', value: 1}
      - {expr: *Bypassing, eval_time: 20m}

  - name: a denied recheck warns for an hour; an allowed one does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_rechecks_total{route="a",result="denied"}', values: 0x4 1x70}
      - {series: 'webhook_guard_rechecks_total{route="b",result="allowed"}', values: 0+1x75}
    promql_expr_test:
      - expr: &RecheckDenied sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardRecheckDenied",alertstate="firing"})
        eval_time: 4m
      - expr: *RecheckDenied
        eval_time: 50m
        exp_samples:
          - {labels: '{route="a",severity="warning"}', value: 1}
      - {expr: *RecheckDenied, eval_time: 70m}

  - name: a denial loop warns while it lasts
    interval: 1m
    input_series:
      - {series: 'webhook_guard_denial_loops{route="a"}', values: 0 2x9 0x5}
      - {series: 'webhook_guard_denial_loops{route="b"}', values: 0x15}
    promql_expr_test:
      - expr: &DenialLoop sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardDenialLoop",alertstate="firing"})
        eval_time: 4m
      - expr: *DenialLoop
        eval_time: 7m
        exp_samples:
          - {labels: '{route="a",severity="warning"}', value: 1}
      - {expr: *DenialLoop, eval_time: 13m}

  - name: no guard at all pages; one that is left does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_build_info{instance="1"}', values: 1x2 stale}
      - {series: 'webhook_guard_build_info{instance="2"}', values: 1x10 stale}
    promql_expr_test:
      - expr: &Absent sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardAbsent",alertstate="firing"})
        eval_time: 10m
      - {expr: *Absent, eval_time: 14m}
      - expr: *Absent
        eval_time: 17m
        exp_samples:
          - {labels: '{severity="critical"}', value: 1}

  - name: a guard that stops answering warns; another target does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_build_info{job="g",instance="1"}', values: 1x2 stale}
      - {series: 'webhook_guard_build_info{job="g",instance="2"}', values: 1x22}
      - {series: 'up{job="g",instance="1"}', values: 1x2 0x15 1x5}
      - {series: 'up{job="other",instance="1"}', values: 1x2 0x20}
    promql_expr_test:
      - expr: &InstanceDown sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardInstanceDown",alertstate="firing"})
        eval_time: 6m
      - expr: *InstanceDown
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="1",job="g",severity="warning"}', value: 1}
      - {expr: *InstanceDown, eval_time: 21m}

  - name: lasting loss of reach pages; a start does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_reachable{job="lost"}', values: 1 0x9}
      - {series: 'webhook_guard_reachable{job="starting"}', values: 0 0 1x8}
    promql_expr_test:
      - expr: &Unreachable sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardUnreachable",alertstate="firing"})
        eval_time: 1m
      - expr: *Unreachable
        eval_time: 7m
        exp_samples:
          - {labels: '{job="lost",severity="critical"}', value: 1}

  - name: a twin that fails open warns from its first failure; the canary, other webhooks and old counts do not
    interval: 1m
    input_series:
      - {series: 'up{cluster="first",job="api"}', values: 1x50}
      - {series: 'up{cluster="quiet",job="api"}', values: 1x50}
      - {series: 'apiserver_admission_webhook_fail_open_count{cluster="first",job="api",name="webhook-guard.a.example.com"}', values: _x20 1x30}
      - {series: 'apiserver_admission_webhook_fail_open_count{cluster="again",job="api",name="webhook-guard-leases.a.example.com"}', values: 3x19 4x30}
      - {series: 'apiserver_admission_webhook_fail_open_count{cluster="quiet",job="api",name="webhook-guard.old.example.com"}', values: 9x50}
      - {series: 'apiserver_admission_webhook_fail_open_count{cluster="quiet",job="api",name="canary.webhook-guard.webhook-guard"}', values: 0+1x50}
      - {series: 'apiserver_admission_webhook_fail_open_count{cluster="quiet",job="api",name="vendor.example.com"}', values: 0+1x50}
    promql_expr_test:
      - {expr: *Bypassing, eval_time: 15m}
      - expr: *Bypassing
        eval_time: 22m
        exp_samples:
          - {labels: '{cluster="first",severity="warning"}', value: 1}
          - {labels: '{cluster="again",severity="warning"}', value: 1}
      - {expr: *Bypassing, eval_time: 35m}

  - name: one refusal for capacity warns for ten minutes
    interval: 1m
    input_series:
      - {series: 'webhook_guard_shed_requests_total{route="a",lane="core"}', values: 0x4 1x20}
      - {series: 'webhook_guard_shed_requests_total{route="a",lane="ordinary"}', values: 7x25}
    promql_expr_test:
      - expr: &Shedding sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardShedding",alertstate="firing"})
        eval_time: 3m
      - expr: *Shedding
        eval_time: 6m
        exp_samples:
          - {labels: '{lane="core",route="a",severity="warning"}', value: 1}
      - {expr: *Shedding, eval_time: 20m}

  - name: every unprotected state warns, even as one follows another, and a contest through its pauses
    interval: 1m
    input_series:
      - {series: 'webhook_guard_protected{configuration="a",state="pending"}', values: 1x4 stale}
      - {series: 'webhook_guard_protected{configuration="a",state="never-reached"}', values: _x5 1x10}
      - {series: 'webhook_guard_protected{configuration="missing",state="missing"}', values: 1x15}
      - {series: 'webhook_guard_protected{configuration="refused",state="refused"}', values: 1x15}
      - {series: 'webhook_guard_protected{configuration="released",state="released"}', values: 1x15}
      - {series: 'webhook_guard_protected{configuration="protected",state="protected"}', values: 1x15}
      - {series: 'webhook_guard_protected{configuration="observed",state="observed"}', values: 1x15}
      - {series: 'webhook_guard_protected{configuration="contested",state="contested"}', values: 1 stale}
      - {series: 'webhook_guard_protected{configuration="partial",state="partial"}', values: 1x15}
      - {series: 'webhook_guard_cycle{configuration="ring"}', values: 1x15}
    promql_expr_test:
      - expr: &ProtectionMissing sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardProtectionMissing",alertstate="firing"})
        eval_time: 9m
      - expr: *ProtectionMissing
        eval_time: 11m
        exp_samples:
          - {labels: '{configuration="a",severity="warning"}', value: 1}
          - {labels: '{configuration="contested",severity="warning"}', value: 1}
          - {labels: '{configuration="partial",severity="warning"}', value: 1}
          - {labels: '{configuration="ring",severity="warning"}', value: 1}
          - {labels: '{configuration="missing",severity="warning"}', value: 1}
          - {labels: '{configuration="refused",severity="warning"}', value: 1}
          - {labels: '{configuration="released",severity="warning"}', value: 1}

  - name: a config that stays bad warns; one caught halfway through an update does not
    interval: 1m
    input_series:
      - {series: 'webhook_guard_config_valid{job="bad"}', values: 1 0x9}
      - {series: 'webhook_guard_config_valid{job="updating"}', values: 1 0 1x8}
    promql_expr_test:
      - expr: &ConfigInvalid sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardConfigInvalid",alertstate="firing"})
        eval_time: 1m
      - expr: *ConfigInvalid
        eval_time: 7m
        exp_samples:
          - {labels: '{job="bad",severity="warning"}', value: 1}

  - name: doctor's errors warn until they are gone
    interval: 1m
    input_series:
      - {series: 'webhook_guard_findings{code="c1",severity="error",kind="APIService",name="a"}', values: 1x70 stale}
      - {series: 'webhook_guard_findings{code="c2",severity="warning",kind="APIService",name="b"}', values: 1x70 stale}
    promql_expr_test:
      - expr: &DoctorError sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardDoctorError",alertstate="firing"})
        eval_time: 10m
      - expr: *DoctorError
        eval_time: 65m
        exp_samples:
          - {labels: '{code="c1",kind="APIService",name="a",severity="warning"}', value: 1}
      - {expr: *DoctorError, eval_time: 75m}

  - name: the apiserver's view alerts where the guard's own does not, and excuses what only the guard cannot call
    interval: 1m
    input_series:
      - {series: 'webhook_guard_apiserver_view{route="firewalled",state="unreachable"}', values: 1x9}
      - {series: 'webhook_guard_apiserver_view{route="hangs",state="failing"}', values: 1x9}
      - {series: 'webhook_guard_backend_healthy{route="hangs"}', values: 1x9}
      - {series: 'webhook_guard_apiserver_view{route="dead",state="unreachable"}', values: 1x9}
      - {series: 'webhook_guard_backend_healthy{route="dead"}', values: 0x9}
      - {series: 'webhook_guard_endpoint_healthy{route="dead",address="only"}', values: 0x9}
      - {series: 'webhook_guard_apiserver_view{route="private",state="alone"}', values: 1x9}
      - {series: 'webhook_guard_backend_healthy{route="private"}', values: 0x9}
      - {series: 'webhook_guard_backend_healthy{route="one-pod"}', values: 1x9}
      - {series: 'webhook_guard_endpoint_healthy{route="one-pod",address="bad"}', values: 0x9}
      - {series: 'webhook_guard_endpoint_healthy{route="one-pod",address="good"}', values: 1x9}
    promql_expr_test:
      - expr: &CallsFailing sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardCallsFailing",alertstate="firing"})
        eval_time: 3m
      - expr: *CallsFailing
        eval_time: 6m
        exp_samples:
          - {labels: '{route="hangs",severity="warning"}', value: 1}
          - {labels: '{route="one-pod",severity="warning"}', value: 1}
      - expr: *WebhookDown
        eval_time: 3m
        exp_samples:
          - {labels: '{route="dead",severity="critical"}', value: 1}
          - {labels: '{route="firewalled",severity="critical"}', value: 1}

  - name: two dead webhooks with five routes page twice, and a certificate of the guard's own once
    interval: 1m
    input_series:
      - {series: 'webhook_guard_backend_healthy{route="gone/mutating/a"}', values: 0x10}
      - {series: 'webhook_guard_backend_healthy{route="gone/validating/a"}', values: 0x10}
      - {series: 'webhook_guard_same_cause{route="gone/validating/a",side="backend"}', values: 1x10}
      - {series: 'webhook_guard_backend_healthy{route="stale/mutating/a"}', values: 0x10}
      - {series: 'webhook_guard_backend_healthy{route="stale/validating/a"}', values: 0x10}
      - {series: 'webhook_guard_backend_healthy{route="stale/validating/b"}', values: 0x10}
      - {series: 'webhook_guard_certificate_trusted{route="stale/mutating/a",side="backend"}', values: 0x10}
      - {series: 'webhook_guard_certificate_trusted{route="stale/validating/a",side="backend"}', values: 0x10}
      - {series: 'webhook_guard_certificate_trusted{route="stale/validating/b",side="backend"}', values: 0x10}
      - {series: 'webhook_guard_same_cause{route="stale/validating/a",side="backend"}', values: 1x10}
      - {series: 'webhook_guard_same_cause{route="stale/validating/b",side="backend"}', values: 1x10}
      - {series: 'webhook_guard_apiserver_view{route="stale/mutating/a",state="unreachable"}', values: 1x10}
      - {series: 'webhook_guard_build_info{job="own"}', values: 1x10}
      - {series: 'webhook_guard_reachable{job="own"}', values: 0x10}
      - {series: 'webhook_guard_certificate_trusted{job="own",route="a",side="guard"}', values: 0x10}
      - {series: 'webhook_guard_certificate_trusted{job="own",route="b",side="guard"}', values: 0x10}
      - {series: 'webhook_guard_same_cause{job="own",route="b",side="guard"}', values: 1x10}
    promql_expr_test:
      - expr: sum by (alertname, route) (ALERTS{severity="critical",alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="WebhookGuardWebhookDown",route="gone/mutating/a"}', value: 1}
          - {labels: '{alertname="WebhookGuardCertificateMismatch",route="stale/mutating/a"}', value: 1}
          - {labels: '{alertname="WebhookGuardCertificateMismatch",route="a"}', value: 1}

  - name: a central Prometheus sees one cluster's guard go, and each of them once all are gone
    interval: 1m
    input_series:
      - {series: 'webhook_guard_build_info{cluster="east"}', values: 1x2 stale}
      - {series: 'webhook_guard_build_info{cluster="west"}', values: 1x10 stale}
    promql_expr_test:
      - {expr: *Absent, eval_time: 9m, exp_samples: [{labels: '{cluster="east",severity="critical"}', value: 1}]}
      - expr: *Absent
        eval_time: 17m
        exp_samples:
          - {labels: '{cluster="east",severity="critical"}', value: 1}
          - {labels: '{cluster="west",severity="critical"}', value: 1}

  - name: lost rechecks and a record that stays unwritten warn, until they are mended
    interval: 1m
    input_series:
      - {series: 'webhook_guard_rechecks_lost{job="a"}', values: 3x12 0x5}
      - {series: 'webhook_guard_record_saved{job="a"}', values: 0x12 1x5}
      - {series: 'webhook_guard_record_saved{job="blip"}', values: 0x3 1x14}
    promql_expr_test:
      - {expr: *Bypassing, eval_time: 11m, exp_samples: [{labels: '{severity="warning"}', value: 1}]}
      - {expr: *Bypassing, eval_time: 15m}
      - expr: &RecordNotSaved sum without (alertname, alertstate) (ALERTS{alertname="WebhookGuardRecordNotSaved",alertstate="firing"})
        eval_time: 15m
      - {expr: *RecordNotSaved, eval_time: 11m, exp_samples: [{labels: '{job="a",severity="warning"}', value: 1}]}

  - name: the page for a wrong certificate names the webhook, and the command
    interval: 1m
    input_series:
      - {series: 'webhook_guard_certificate_trusted{route="gmsa/validating/a.b.c",side="backend"}', values: 0x5}
    alert_rule_test:
      - alertname: WebhookGuardCertificateMismatch
        eval_time: 2m
        exp_alerts:
          - exp_labels: {route: gmsa/validating/a.b.c, side: backend, severity: critical}
            exp_annotations:
              summary: The apiserver does not trust the certificate of the webhook "gmsa".
              description: >-
                Tenants' requests that need the webhook are refused. Run `webhook-guard repair gmsa`. It adds the CA that
                signed the certificate to the caBundle, or restarts a pod that still serves an old one.
                `webhook-guard status --cluster` names the cause, and says whether critical requests get through.
