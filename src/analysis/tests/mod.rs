//! Each check, on one sound cluster with one thing changed. A real apiserver judges them in the test suite.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::model::annotations::Address;
use crate::model::conditions;
use crate::model::stage::Stage;
use crate::model::twin_state::{Maker, Mode, Scope, Settings};
use crate::model::{ClientConfig, Configuration, DialResult};
use crate::plan::{self, Desired, Intent, TwinSpec};
use crate::trust::mint::Authority;
use crate::trust::{Bundle, Purpose, assess};

const DAY: Duration = Duration::from_hours(24);
/// The webhook's selector, taken away.
const EVERYWHERE: (&str, &str) = (r#"{matchLabels: {tenant: "yes"}}"#, "{}");
const CNI_LACKS_PODS: (&str, &str) = ("currentNumberScheduled: 1", "currentNumberScheduled: 0");

struct Fixture {
    snapshot: Snapshot,
    ca: Authority,
    criteria: Criteria,
}

fn authority(days: u32) -> Authority {
    Authority::new("ca", Timestamp::now() - DAY..Timestamp::now() + DAY * days).unwrap()
}

impl Fixture {
    /// `cluster.yaml` with these replacements and `more` documents, as if it were read from a cluster.
    fn new(replacements: &[(&str, &str)], more: &str) -> Self {
        let ca = authority(365);
        let mut text = format!("{}---\n{more}", include_str!("cluster.yaml"));
        for (old, new) in replacements {
            assert!(text.contains(old), "{old}");
            text = text.replace(old, new);
        }
        let text = text.replace(
            "CA-BUNDLE",
            &ClientConfig::encode_bundle(&Bundle::new([ca.certificate.clone()])),
        );
        let mut snapshot =
            Snapshot::from_files([(String::new(), Ok(text.into()))], Timestamp::now());
        snapshot.unchecked.retain(|gap| gap.reason != Gap::NeedsCluster);
        assert_eq!(snapshot.unchecked, []);
        snapshot.is_live = true;
        snapshot.has_all_namespaces = true;
        snapshot.pods.insert("kube-system".into(), Vec::new());
        let endpoint =
            json!({"addresses": ["10.0.0.1"], "targetRef": {"kind": "Pod", "name": "hook-0"}});
        let slices = json!([{"ports": [{"port": 8443}], "endpoints": [endpoint]}]);
        for backend in snapshot.backends.values_mut() {
            backend.slices = serde_json::from_value(slices.clone()).ok();
        }
        let criteria = Criteria { expiry_window: 14 * DAY, ..Criteria::default() };
        let mut fixture = Self { snapshot, ca, criteria };
        fixture.serve(&fixture.ca.clone(), 365);
        fixture
    }

    fn with(replacements: &[(&str, &str)]) -> Self {
        Self::new(replacements, "")
    }

    /// Every dial ends like this.
    fn dials(&mut self, result: DialResult) -> &mut Self {
        let targets = self.snapshot.call_targets();
        let dials = targets.iter().flat_map(|target| self.snapshot.dials_for(target));
        self.snapshot.dials = dials.map(|dial| (dial, result.clone())).collect();
        self
    }

    /// Every server shows a certificate from `signer`.
    fn serve(&mut self, signer: &Authority, days: u32) -> &mut Self {
        self.serve_within(signer, DAY, DAY * days)
    }

    fn serve_within(&mut self, signer: &Authority, age: Duration, left: Duration) -> &mut Self {
        let now = Timestamp::now();
        let bundle = Bundle::new([self.ca.certificate.clone()]);
        let identity = signer.issue(&["hook"], now - age..now + left).unwrap().identity().unwrap();
        self.dials(DialResult::Served(assess(identity.chain(), &bundle, Purpose::AnyServer, now)))
    }

    fn protect(&mut self, made_by: Maker) -> &mut Self {
        let address = (made_by == Maker::Guard).then(|| Address::Url("https://guard".into()));
        let scope = Scope {
            own_namespace: true,
            per_entry: true,
            rules: self.snapshot.rules(&self.criteria.policy),
            ..Scope::default()
        };
        let settings = Settings {
            mode: Mode::Split,
            max_wait_ms: 30_000,
            address,
            scope,
            lifeline: Default::default(),
        };
        let intent = Intent::Protect(Arc::new(TwinSpec {
            made_by,
            guard: None,
            stamp: 1,
            settings,
            position: if made_by == Maker::Rescue { Stage::Rescued } else { Stage::Split }.into(),
        }));
        let cluster = &mut self.snapshot.configurations;
        let intents = cluster.keys().map(|key| (key.clone(), intent.clone())).collect();
        *cluster = plan::simulate(cluster, &Desired { intents, ..Desired::default() }).1;
        self.serve(&self.ca.clone(), 365)
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Configuration)) -> &mut Self {
        let live = self.snapshot.configurations.values_mut().find(|live| live.key.name == name);
        change(Arc::make_mut(live.unwrap()));
        self
    }

    fn report(&self) -> Report {
        check(&self.snapshot, &self.criteria)
    }

    /// The findings must be exactly these, in this order, and say each of `parts`.
    #[track_caller]
    fn expect(&self, findings: &[&str], parts: &[&str]) {
        let report = self.report();
        let found = report
            .findings
            .iter()
            .map(|finding| format!("{} {}", finding.severity.as_ref(), finding.code.as_ref()));
        let text = serde_json::to_string(&report).unwrap();
        assert_eq!(Vec::from_iter(found), findings, "{text}");
        parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in {text}"));
    }
}

#[test]
fn a_sound_cluster_has_no_findings_and_what_was_not_dialled_is_not_called_sound() {
    let mut fixture = Fixture::with(&[]);
    fixture.expect(&[], &[r#""complete":true"#, r#""webhooks":1"#]);
    fixture
        .dials(DialResult::Unknown("no route".into()))
        .expect(&[], &[r#""complete":false"#, "no route"]);
    assert_eq!(fixture.report().worst(), Some(Severity::Warning));
}

#[test]
fn each_fault_of_a_service_hides_those_that_it_causes() {
    let down = || DialResult::Down("refused".into());
    let mut fixture = Fixture::with(&[]);
    fixture.dials(down()).expect(&["error unreachable"], &["pod hook-0 (10.0.0.1:8443): refused"]);
    fixture.snapshot.backends.values_mut().for_each(|backend| backend.slices = Some(Vec::new()));
    fixture.expect(&["error no-endpoints"], &["describe pods -l 'app=hook'"]);
    fixture.snapshot.backends.values_mut().for_each(|backend| backend.service = None);
    fixture.expect(&["error service-missing"], &["the namespace vendor has no Service hook"]);

    Fixture::with(&[("port: 443", "port: 80")])
        .expect(&["error port-mismatch"], &["TCP ports: 80"]);
    let mut fixture = Fixture::with(&[("targetPort: 8443", "targetPort: 9443")]);
    fixture.expect(&[], &[]);
    fixture.dials(down()).expect(&["error port-mismatch"], &["listens on 8443"]);
}

#[test]
fn bundles_and_certificates() {
    Fixture::with(&[("CA-BUNDLE", "eA==")]).expect(&["error bundle-invalid"], &["damaged"]);
    let mut fixture = Fixture::with(&[]);
    let ca = fixture.ca.clone();
    fixture
        .serve(&authority(365), 365)
        .expect(&["error certificate-untrusted"], &["same-name-other-key", "delete pod/hook-0"]);
    // In hours: since it was issued, and until it ends.
    for (age, left, is_due) in [
        (77 * 24, 13 * 24, true),
        (75 * 24, 15 * 24, false),
        (1, 23, false),
        (16, 8, false),
        (18, 6, false),
        (6 * 24, 24, false),
        (22, 2, true),
    ] {
        let findings = Vec::from_iter(is_due.then_some("warning certificate-expiring"));
        fixture.serve_within(&ca, DAY * age / 24, DAY * left / 24).expect(&findings, &[]);
    }
}

#[test]
fn a_fail_closed_entry_is_a_risk_where_its_rules_and_selectors_reach() {
    let both = ["warning blocks-itself", "warning blocks-critical"];
    Fixture::with(&[EVERYWHERE]).expect(&both, &["CREATE pods in kube-system"]);
    let selecting = |operator| {
        format!(
            "{{matchExpressions: [{{key: kubernetes.io/metadata.name, operator: {operator}, values: [vendor]}}]}}"
        )
    };
    Fixture::with(&[(EVERYWHERE.0, &selecting("In"))]).expect(&both[..1], &["Service vendor/hook"]);
    Fixture::with(&[(EVERYWHERE.0, &selecting("NotIn"))]).expect(&both[1..], &[]);
    for near_miss in [
        ("Policy: Fail", "Policy: Ignore"),
        ("[CREATE]", "[CONNECT]"),
        ("[v1]", "[v2]"),
        (r#"[""]"#, "[example.com]"),
        ("[pods]", "[pods/exec]"),
        ("[pods]", "[pods], scope: Cluster"),
        ("timeoutSeconds: 10", "objectSelector: {matchLabels: {inject: me}}"),
    ] {
        Fixture::with(&[EVERYWHERE, near_miss]).expect(&[], &[]);
    }
    Fixture::with(&[EVERYWHERE, ("[pods]", "['pods/*']")])
        .expect(&[both[0], both[1], "warning blocks-maintenance"], &["pods/binding"]);
    let theirs = ("timeoutSeconds: 10", "matchConditions: [{name: theirs, expression: x}]");
    Fixture::with(&[EVERYWHERE, theirs])
        .expect(&both, &["an outage may stop", "matchCondition theirs"]);
}

#[test]
fn timeouts_on_leases_add_up_in_the_mutating_phase_only() {
    let rules = "[{apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [UPDATE]}]";
    let slow = |kind, name| {
        let entry = format!(
            "{{name: e, clientConfig: {{url: 'https://h'}}, failurePolicy: Ignore, timeoutSeconds: 3, rules: {rules}}}"
        );
        format!(
            "{{kind: {kind}WebhookConfiguration, metadata: {{name: {name}}}, webhooks: [{entry}]}}\n---\n"
        )
    };
    Fixture::new(&[], &(slow("Validating", "a") + &slow("Validating", "b"))).expect(&[], &[]);
    for second in ["Mutating", "Validating"] {
        Fixture::new(&[], &(slow("Mutating", "a") + &slow(second, "b")))
            .expect(&["warning slow-on-leases"], &["for 6s"]);
    }
}

#[test]
fn a_blocked_workload_follows_its_cause_and_names_the_nodes_that_wait() {
    let risks = ["warning blocks-itself", "warning blocks-critical"];
    Fixture::with(&[EVERYWHERE, CNI_LACKS_PODS]).expect(&risks, &[]);
    for (operator, is_waiting) in [("Gt", true), ("Lt", false), ("NotIn", true), ("In", false)] {
        let terms = format!(
            "{{nodeSelectorTerms: [{{matchExpressions: [{{key: cores, operator: {operator}, values: ['4']}}]}}]}}"
        );
        let affinity = format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {terms}}}}}"
        );
        let mut fixture =
            Fixture::with(&[EVERYWHERE, CNI_LACKS_PODS, ("hostNetwork: true", &affinity)]);
        let findings = [["error certificate-untrusted", "error workload-blocked"], risks].concat();
        fixture
            .serve(&authority(365), 365)
            .expect(&findings, &["DaemonSet kube-system/cni", "webhook-guard rescue hook"]);
        let waiting = fixture.report().findings[1].consequences.concat();
        assert_eq!(waiting.contains("node node-1 (NotReady: cni plugin"), is_waiting, "{operator}");
    }
}

#[test]
fn an_unavailable_api_names_what_would_restore_it() {
    let api = |status| {
        format!(
            "apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {{name: v1.example.com, annotations: {{meta.helm.sh/release-name: vendor}}}}
spec: {{service: {{namespace: vendor, name: hook}}, insecureSkipTLSVerify: true}}
status: {{conditions: [{{type: Available, status: '{status}', message: 'bad status: 404'}}]}}"
        )
    };
    Fixture::new(&[], &api("True")).expect(&[], &[]);
    let mut fixture = Fixture::new(&[], &api("False"));
    fixture.criteria.commands.helm_flags = " --kube-context c".into();
    fixture.expect(&["error apiservice-unavailable"], &["obsolete", "--kube-context c -- vendor"]);
}

#[test]
fn a_broken_conversion_webhook_says_what_fails() {
    let crd = "apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com, uid: u}
spec:
  versions: [{name: v1, storage: true}, {name: v2, served: true}]
  conversion: {strategy: Webhook, webhook: {clientConfig: {url: 'https://h', caBundle: eA==}}}";
    Fixture::new(&[], crd)
        .expect(&["error conversion-broken"], &["any version but the stored one"]);
}

#[test]
fn protection_that_is_whole_unserved_stale_or_half_there() {
    let protected = |maker| {
        let mut fixture = Fixture::with(&[EVERYWHERE]);
        fixture.protect(maker);
        fixture
    };
    protected(Maker::Guard).expect(&[], &[]);
    protected(Maker::Rescue).expect(&["warning twin-stale"], &["`rescue` made hook--guard"]);
    let mut fixture = protected(Maker::Guard);
    for (_, result) in
        fixture.snapshot.dials.iter_mut().filter(|(dial, _)| dial.server_name == "guard")
    {
        *result = DialResult::Down("refused".into());
    }
    fixture.expect(&["error twin-stale"], &["down or untrusted"]);
    protected(Maker::Guard)
        .edit("hook", |live| live.entries[0].timeout_seconds = Some(2))
        .expect(&["warning twin-stale"], &["differs in timeoutSeconds"]);

    let findings =
        ["warning protection-incomplete", "warning blocks-itself", "warning blocks-critical"];
    protected(Maker::Guard)
        .edit("hook", |live| conditions::set_condition(&mut live.entries[0], None))
        .expect(&findings, &["lacks the guard's condition"]);
    let mut fixture = protected(Maker::Guard);
    fixture.snapshot.configurations.retain(|key, _| key.name == "hook");
    fixture.expect(&["error protection-incomplete"], &["but no twin"]);
}

#[test]
fn only_rules_that_are_in_force_can_trust_a_namespace_that_does_not_exist() {
    let mut fixture = Fixture::with(&[]);
    fixture.criteria.policy.guard_namespace = Some("absent".into());
    fixture.expect(&[], &[]);
    fixture.criteria.has_config = true;
    fixture.expect(
        &["warning unclaimed-namespace"],
        &["does not exist: absent.", "create namespace absent"],
    );
}
