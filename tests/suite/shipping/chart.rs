//! What the chart renders.

use serde_json::{Value, json};

use super::{attempt, read_yaml, repository, run};
use crate::support::apiserver::Cluster;
use crate::support::{Folder, assert_has, guard};

pub const MINIMAL: [&str; 2] = ["--set", "protect[0].name=my-webhook"];

pub struct Rendered(pub Vec<Value>);

impl Rendered {
    #[track_caller]
    pub fn with(args: &[&str]) -> Self {
        Self(serde_saphyr::from_multiple(&template(args).unwrap()).unwrap())
    }

    /// With what Helm renders only where it talks to a cluster.
    #[track_caller]
    pub fn against(cluster: &Cluster, args: &[&str]) -> Self {
        let chart = repository("charts/webhook-guard");
        let common = ["template", "webhook-guard", &chart, "-n", "kube-system", "--dry-run=server"];
        Self(
            serde_saphyr::from_multiple(
                &cluster.tool("helm", &[&common, args].concat()).success().stdout,
            )
            .unwrap(),
        )
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.of(kind).find(|object| object["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} named {name}"))
    }

    pub fn of(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn config(&self) -> Value {
        let text = &self.get("ConfigMap", "webhook-guard")["data"]["config.yaml"];
        serde_saphyr::from_str(text.as_str().unwrap()).unwrap()
    }

    pub fn pod(&self) -> &Value {
        &self.of("Deployment").chain(self.of("DaemonSet")).next().unwrap()["spec"]["template"]
    }
}

pub fn every_value() -> String {
    repository("tests/suite/shipping/every_value.yaml")
}

fn template(args: &[&str]) -> Result<String, String> {
    let chart = repository("charts/webhook-guard");
    attempt("helm", &[&["template", "webhook-guard", &chart, "-n", "kube-system"], args].concat())
}

/// What Helm makes of a `--set`, as a file.
fn as_values(set: &str) -> String {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("templates")).unwrap();
    folder.write("Chart.yaml", "{apiVersion: v2, name: echo, version: 1.0.0}");
    folder.write("templates/values.yaml", "{{ toYaml .Values }}");
    run("helm", &["template", &folder.path(""), "--set", set])
}

fn minimal_with(set: &str) -> Rendered {
    Rendered::with(&[&MINIMAL[..], &["--set", set]].concat())
}

#[test]
fn every_version_is_the_crates() {
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(read_yaml("charts/webhook-guard/Chart.yaml")[0]["appVersion"], version);
    let sidecar = read_yaml("docs/examples/sidecar/kustomization.yaml");
    assert_eq!(sidecar[0]["images"][0]["newTag"], version);
    let pod = read_yaml("docs/examples/static-pod.yaml");
    assert_eq!(pod[0]["spec"]["containers"][0]["image"], format!("webhook-guard:{version}"));
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn rendering_twice_gives_the_same_bytes() {
    for args in [MINIMAL, ["--values", &every_value()]] {
        assert_eq!(template(&args).unwrap(), template(&args).unwrap());
    }
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn the_roles_are_the_documented_ones() {
    let rendered = minimal_with("doctor.enabled=true,witness=true");
    let documented = [read_yaml("docs/rbac.yaml"), read_yaml("docs/doctor-rbac.yaml")].concat();
    for role in &documented {
        let name = role["metadata"]["name"].as_str().unwrap();
        assert_eq!(rendered.get(role["kind"].as_str().unwrap(), name)["rules"], role["rules"]);
    }
    let standing =
        |rendered: &Rendered| rendered.of("Role").chain(rendered.of("ClusterRole")).count();
    assert_eq!(standing(&rendered), documented.len());
    assert_eq!(rendered.config()["doctor"], json!({"interval": "10m"}));
    assert_eq!(standing(&Rendered::with(&MINIMAL)), documented.len() - 1);
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn no_role_has_a_wildcard_or_writes_to_unnamed_objects() {
    let rendered = Rendered::with(&["--values", &every_value(), "--set", "doctor.enabled=true"]);
    let roles = rendered.of("Role").chain(rendered.of("ClusterRole"));
    let rules: Vec<_> = roles.flat_map(|role| role["rules"].as_array().unwrap()).collect();
    assert!(rules.len() > 10);
    for rule in rules {
        assert!(!rule.to_string().contains('*'), "{rule}");
        let is_named = rule["resourceNames"].as_array().is_some_and(|names| !names.is_empty());
        let is_harmless = rule["resources"] == json!(["events"])
            || only_reads(rule) && !rule["resources"].to_string().contains("secrets");
        assert!(is_named || is_harmless, "{rule}");
        assert!(!rule.to_string().contains("watched"), "an observed name is writable: {rule}");
    }
}

fn only_reads(rule: &Value) -> bool {
    let mut verbs = rule["verbs"].as_array().unwrap().iter();
    verbs.all(|verb| ["get", "list", "watch"].contains(&verb.as_str().unwrap()))
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn observing_changes_no_configuration_and_plain_routes_need_no_token() {
    let observing = minimal_with("protect[0].mode=observe");
    let rules = observing.get("ClusterRole", "webhook-guard")["rules"].as_array().unwrap();
    assert!(rules.iter().all(only_reads));
    assert!(observing.config()["cluster"]["advertise"].is_null());

    let route = "routes[0].name=a,routes[0].backend.url=https://10.0.0.1,routes[0].backend.ca=x";
    let plain = Rendered::with(&["--set", route, "--set", "tls.secretName=tls"]);
    assert_eq!(plain.of("ClusterRole").chain(plain.of("Role")).count(), 0);
    assert_eq!(plain.pod()["spec"]["automountServiceAccountToken"], false);
    assert!(plain.config()["cluster"].is_null());
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn no_values_mean_discovery_and_only_that_or_a_pattern_widens_the_rights() {
    let rules =
        |it: &Rendered| it.get("ClusterRole", "webhook-guard")["rules"].as_array().unwrap().clone();
    let is_broad = |it: &Rendered| {
        rules(it).iter().any(|it| {
            !only_reads(it) && it["resourceNames"].is_null() && it["resources"] != json!(["events"])
        })
    };
    let discover = |it: &Rendered| it.config()["cluster"]["discover"].take();
    let bare = Rendered::with(&[]);
    assert!(is_broad(&bare) && discover(&bare) == json!({"mode": "standby", "exclude": []}));
    let observing = Rendered::with(&["--set", "discover.mode=observe"]);
    assert!(rules(&observing).iter().all(only_reads));

    for (set, expected) in [
        ("protect[0].mode=standby", (false, false)),
        ("protect[0].name=my-*", (true, false)),
        ("discover.exclude[0]=a*", (true, true)),
    ] {
        let rendered = minimal_with(set);
        assert_eq!((is_broad(&rendered), discover(&rendered).is_object()), expected, "{set}");
    }
    // A name alone gets nothing of it, and a split not even the witnesses.
    let named = Rendered::with(&MINIMAL);
    assert!(!is_broad(&named) && discover(&named).is_null());
    for args in [
        &[&MINIMAL[..], &["--set", "protect[0].mode=split"]].concat()[..],
        &["--set", "releasing[0]=a"],
        &["--values", &every_value(), "--set", "doctor.enabled=true"],
    ] {
        let rendered = Rendered::with(args);
        let roles = json!(Vec::from_iter(rendered.of("ClusterRole"))).to_string();
        assert!(
            ["witness", "/metrics", "policies"].iter().all(|it| !roles.contains(it)),
            "{roles}"
        );
        assert!(!is_broad(&rendered) && discover(&rendered).is_null());
    }
}

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn each_placement_needs_nothing_that_a_stuck_node_lacks() {
    let cluster = Cluster::start();
    let [service, beside] = ["placement=service", "placement=controlPlane"]
        .map(|set| Rendered::against(&cluster, &[&MINIMAL[..], &["--set", set]].concat()));
    assert_eq!(service.get("Deployment", "webhook-guard")["spec"]["replicas"], 2);
    assert_eq!(service.get("Service", "webhook-guard")["spec"]["publishNotReadyAddresses"], true);
    assert_eq!(service.get("PodDisruptionBudget", "webhook-guard")["spec"]["maxUnavailable"], 1);
    assert_eq!(beside.config()["listen"], "127.0.0.1:10643");
    assert_eq!(beside.config()["cluster"]["advertise"], json!({"url": "https://127.0.0.1:10643"}));
    for (rendered, class) in
        [(service, "system-cluster-critical"), (beside, "system-node-critical")]
    {
        for pod in [rendered.pod(), rendered.get("Pod", "webhook-guard-release")] {
            let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
            assert_eq!(spec["hostNetwork"], true);
            assert_eq!(spec["dnsPolicy"], "Default");
            assert_eq!(spec["priorityClassName"], class);
            assert_eq!(spec["securityContext"]["runAsNonRoot"], true);
            assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
            assert!(container["ports"].is_null());
        }
    }
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn values_reach_the_config_as_they_were_written() {
    let (rendered, values) = (
        Rendered::with(&["--values", &every_value()]),
        read_yaml("tests/suite/shipping/every_value.yaml").remove(0),
    );
    for key in ["critical", "overrides", "limits", "denialLoops", "rechecks"] {
        assert_eq!(rendered.config()[key], values[key]);
    }
    let pod = rendered.pod();
    assert_eq!(pod["spec"]["containers"][0]["image"], "example.com/guard:1.10");
    assert_eq!(pod["spec"]["dnsPolicy"], "ClusterFirstWithHostNet");
    assert_eq!(pod["metadata"]["annotations"]["note"], "a: b");
    let checksum = |rendered: Rendered| rendered.pod()["metadata"]["annotations"].clone();
    assert_ne!(
        checksum(Rendered::with(&MINIMAL)),
        checksum(minimal_with("rechecks.enabled=false"))
    );
    for reloadable in [
        "critical.rules[0].namespaces={storage}",
        "overrides[0].name=o,overrides[0].match.users={u},overrides[0].denial=no,overrides[0].expires=2030-01-01T00:00:00Z",
        "protect[1].name=another,protect[0].mode=inline",
        "discover.enabled=true,disengageAfter=5m,record.retention=48h",
        "doctor.enabled=true",
    ] {
        assert_eq!(minimal_with(reloadable).pod(), Rendered::with(&MINIMAL).pod(), "{reloadable}");
    }
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn bad_values_stop_the_render_and_say_why_and_validate_agrees() {
    assert_has(
        &template(&["--set", "discover.enabled=false"]).unwrap_err(),
        &["nothing to guard", "protect[0].name=NAME"],
    );
    let route = "routes[0].name=a,routes[0].backend.url=https://a";
    let whole = format!("{route},tls.secretName=a,routes[0].backend.caSecret.name=c");
    for (set, why) in [
        ("replica=3", "'replica' not allowed"),
        ("protect[0].mod=inline", "'mod' not allowed"),
        ("critical.rules[0].namespace[0]=a", "'namespace' not allowed"),
        ("protect[0].name=*", "/protect/0/name"),
        ("protect[0].maxWait=3", "/protect/0/maxWait"),
        ("placement=sidecar", "controlPlane"),
        ("protect[1].name=my-webhook", "lists my-webhook twice"),
        ("ports.admin=10643", "give each its own"),
        ("tls.clientNames[0]=a", "set tls.clientCa"),
        (route, "set tls.secretName"),
        (&format!("{route},tls.secretName=a"), "either backend.ca or backend.caSecret"),
        (&format!("{whole},routes[1].name=b,routes[1].backend.url=https://b"), "another's prefix"),
        (
            &format!("{whole},routes[0].backend.url=https://a.b.svc,apiServer.host=api"),
            "cluster DNS",
        ),
        ("placement=controlPlane,affinity.podAffinity.a=b", "give it a nodeAffinity"),
        ("protect[0].maxWait=60s", "choose from 10ms to 30s"),
        ("protect[0].probe.interval=1ms", "out of range"),
        ("doctor.enabled=true,doctor.interval=24h 1s", "out of range"),
        ("disengageAfter=500ms", "out of range"),
        ("record.retention=59s", "out of range"),
        ("denialLoops.window=25h", "out of range"),
        ("critical.rules[0].operations[0]=patch", "/critical/rules/0/operations/0"),
        ("critical.rules[0].resources[0]=Pod", "/critical/rules/0/resources/0"),
        (
            "overrides[0].name=o,overrides[0].match.users[0]=u,overrides[0].denial=d,overrides[0].expires=2030-01-31T10:00:00",
            "/overrides/0/expires",
        ),
        ("placement=controlPlane,hostNetwork=false", "needs hostNetwork"),
        ("serviceAccount.create=false", "set serviceAccount.name"),
        (
            "prometheusRule.enabled=true,prometheusRule.labelsByAlert.Typo.a=b",
            "no such alert: Typo",
        ),
        ("critical.presets[0]=calcio", "/critical/presets/0"),
        ("critical.rules[0].name=all", "/critical/rules/0"),
        ("prometheusRule.enabled=true,prometheusRule.disabled[0]=Typo", "no such alert: Typo"),
    ] {
        assert_has(&template(&[&MINIMAL[..], &["--set", set]].concat()).unwrap_err(), &[why]);
        let values = as_values(&format!("{},{set}", MINIMAL[1]));
        let verdict = guard::run_with_input(&["validate", "-"], values.as_bytes());
        assert_eq!(verdict.code, 1, "{set}: {verdict:?}");
    }
    let old = [&MINIMAL[..], &["--kube-version", "1.29.0"]].concat();
    assert_has(&template(&old).unwrap_err(), &["1.30", "mode=observe"]);
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn the_operators_objects_carry_the_plain_files() {
    let rendered = Rendered::with(&["--values", &every_value()]);
    let plain = read_yaml("charts/webhook-guard/files/alerts.yaml").remove(0);
    assert_eq!(rendered.get("PrometheusRule", "webhook-guard")["spec"], plain);
    assert_eq!(
        rendered.get("ConfigMap", "webhook-guard-dashboard")["data"]["webhook-guard.json"],
        include_str!("../../../charts/webhook-guard/files/dashboard.json")
    );
    let monitor = &rendered.get("ServiceMonitor", "webhook-guard")["spec"];
    let wanted = monitor["selector"]["matchLabels"].as_object().unwrap();
    let selected = rendered.of("Service").filter(|service| {
        wanted.iter().all(|(key, value)| service["metadata"]["labels"][key] == *value)
    });
    let ports: Vec<_> = selected.map(|service| &service["spec"]["ports"][0]["name"]).collect();
    assert_eq!(ports, [&monitor["endpoints"][0]["port"]]);
}

#[test]
#[ignore = "needs helm and promtool: run `make test`"]
fn alerts_can_be_left_out_and_linked_to_the_runbook() {
    let rendered = minimal_with(
        "prometheusRule.enabled=true,prometheusRule.disabled[0]=WebhookGuardAbsent,\
         prometheusRule.runbookUrl=https://example.com/runbook",
    );
    let (rules, folder) =
        (rendered.get("PrometheusRule", "webhook-guard")["spec"].to_string(), Folder::new());
    assert!(!rules.contains("WebhookGuardAbsent"));
    assert_has(&rules, &["https://example.com/runbook#webhookguardwebhookdown"]);
    run("promtool", &["check", "rules", &folder.write("rules.yaml", rules)]);
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn a_fleets_values_reach_each_object_that_they_are_for() {
    let set = "prometheusRule.alertLabels.team=core,prometheusRule.labelsByAlert.WebhookGuardAbsent.severity=page";
    let rendered = Rendered::with(&["--values", &every_value(), "--set", set]);
    for metadata in rendered.0.iter().chain([rendered.pod()]).map(|it| &it["metadata"]) {
        assert_eq!(
            [&metadata["labels"]["fleet"], &metadata["annotations"]["owner"]],
            ["1", "a: b"]
        );
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "webhook-guard");
    }
    let pod = &rendered.pod()["spec"];
    assert_eq!(
        rendered.get("ServiceAccount", "fleet-guard")["metadata"]["annotations"]["role"],
        "x"
    );
    assert_eq!(pod["serviceAccountName"], "fleet-guard");
    assert!(
        rendered
            .of("RoleBinding")
            .chain(rendered.of("ClusterRoleBinding"))
            .all(|it| it["subjects"][0]["name"] == "fleet-guard")
    );
    assert_eq!(
        pod["topologySpreadConstraints"][0]["labelSelector"],
        rendered.get("Deployment", "webhook-guard")["spec"]["selector"]
    );
    assert_has(&pod["containers"][0].to_string(), &["HTTPS_PROXY", "\"/extra\""]);
    assert_has(&pod["volumes"].to_string(), &["\"extra\""]);
    let endpoint = &rendered.get("ServiceMonitor", "webhook-guard")["spec"]["endpoints"][0];
    assert_eq!(
        [&endpoint["relabelings"][0]["replacement"], &endpoint["metricRelabelings"][0]["regex"]],
        ["a", "pod"]
    );
    let ingress =
        rendered.get("NetworkPolicy", "webhook-guard")["spec"]["ingress"].as_array().unwrap();
    let open = Vec::from_iter(
        ingress.iter().map(|it| (it["ports"][0]["port"].as_u64().unwrap(), it["from"].is_null())),
    );
    assert_eq!(open, [(10690, false), (10643, true)]);
    let groups =
        rendered.get("PrometheusRule", "webhook-guard")["spec"]["groups"].as_array().unwrap();
    let rules = groups.iter().flat_map(|group| group["rules"].as_array().unwrap());
    for rule in rules.filter(|rule| rule["alert"].is_string()) {
        assert_eq!(rule["labels"]["team"], "core");
        assert_eq!(rule["labels"]["severity"] == "page", rule["alert"] == "WebhookGuardAbsent");
    }

    let bare = minimal_with(
        "rbac.create=false,serviceAccount.create=false,serviceAccount.name=theirs,hostNetwork=false",
    );
    assert!(
        bare.0
            .iter()
            .all(|it| !it["kind"].to_string().contains("Role") && it["kind"] != "ServiceAccount")
    );
    assert_eq!(bare.pod()["spec"]["hostNetwork"], false);
    assert!(!bare.pod()["spec"]["tolerations"].to_string().contains("not-ready"));

    let own = minimal_with("defaultTolerations=false,tolerations[0].key=mine");
    assert_eq!(own.pod()["spec"]["tolerations"], json!([{"key": "mine"}]));
}
