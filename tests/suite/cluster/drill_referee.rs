//! The apiserver referees the drill: what it lets start is what `drill` said would.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use serde_json::{Value, json};

use super::doctor::Report;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::free_address;
use crate::support::guard::{Setup, merge};
use crate::support::protecting::REPLICA_SET_CONTROLLER as CONTROLLER;
use crate::support::webhook::{Answer, Webhook};

const HOOKS: [&str; 4] = ["a", "b", "c", "d"];
const SLICE_CONTROLLER: &str = "system:serviceaccount:kube-system:endpointslice-controller";
const KUBELET: &str = "system:node:n1";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";

/// A webhook behind a real Service, which answers with errors while it is dead.
struct Server {
    _webhook: Webhook,
    config: Value,
    is_up: Arc<AtomicBool>,
}

struct Workload {
    resource: &'static str,
    namespace: &'static str,
    name: &'static str,
    labels: Value,
    has_host_network: bool,
    /// A ConfigMap or a Secret that it mounts, and that does not exist.
    lacks: Option<&'static str>,
}

fn server(cluster: &Cluster, namespace: &str) -> Server {
    cluster.namespace(namespace);
    let port = free_address().port();
    let service = json!({"metadata": {"name": "hook"}, "spec": {"selector": {"app": "hook"}, "ports": [{"port": port}]}});
    let service = cluster.create(&format!("/api/v1/namespaces/{namespace}/services"), &service);
    // Only for the drill to see. This apiserver calls the ClusterIP.
    let slice = json!({
        "metadata": {"name": "ready", "labels": {"kubernetes.io/service-name": "hook"}},
        "addressType": "IPv4", "ports": [{"name": "", "port": port}], "endpoints": [{"addresses": ["192.0.2.1"]}],
    });
    cluster.create(
        &format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"),
        &slice,
    );
    let address = format!("{}:{port}", service["spec"]["clusterIP"].as_str().unwrap());
    let (webhook, is_up) = (
        Webhook::at(address.parse().unwrap(), &[&format!("hook.{namespace}.svc")]),
        Arc::<AtomicBool>::default(),
    );
    let flag = is_up.clone();
    webhook.answer(
        move |seen| if flag.load(Relaxed) { seen.allow() } else { Answer::body(500, "dead") },
    );
    let config = json!({"service": {"namespace": namespace, "name": "hook", "port": port}, "caBundle": webhook.ca.base64()});
    Server { _webhook: webhook, config, is_up }
}

fn random_entry(rng: &mut Rng, name: &str, config: &Value) -> Value {
    let rule = |rng: &mut Rng| {
        let (group, resource) = rng
            .choice([
                ("", "pods"),
                ("", "pods"),
                ("", "pods"),
                ("", "pods/*"),
                ("", "pods/binding"),
                ("", "*/status"),
                ("", "serviceaccounts/token"),
                ("", "configmaps"),
                ("", "secrets"),
                ("", "*"),
                ("", "nodes"),
                ("coordination.k8s.io", "leases"),
                ("discovery.k8s.io", "*"),
                ("apps", "*"),
            ])
            .unwrap();
        let (operation, version) = (
            rng.choice(["*", "*", "CREATE", "CREATE", "UPDATE", "DELETE"]),
            rng.choice(["v1", "v1", "*", "*", "v2"]),
        );
        json!({"apiGroups": [group], "apiVersions": [version], "resources": [resource], "operations": [operation], "scope": rng.choice(["*", "Namespaced", "Namespaced", "Cluster"])})
    };
    let requirement = |rng: &mut Rng, key: &str, values: Value| match rng.u8(..5) {
        0 => json!({"key": key, "operator": "In", "values": values}),
        1 => json!({"key": key, "operator": "DoesNotExist"}),
        _ => json!({"key": key, "operator": "NotIn", "values": values}),
    };
    let exempt = Vec::from_iter(
        ["kube-system", "kube-node-lease", name]
            .into_iter()
            .filter(|_| rng.u8(..6) > 0)
            .chain(["x"]),
    );
    let mut namespaces =
        vec![json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": exempt})];
    namespaces.extend((rng.u8(..3) == 0).then(|| requirement(rng, "tier", json!(["1"]))));
    let objects =
        Vec::from_iter((rng.u8(..4) == 0).then(|| requirement(rng, "color", json!(["red"]))));
    let expression = rng.choice([
        "true",
        "true",
        "!request.userInfo.username.startsWith('system:node:') || request.resource.resource in ['secrets', 'configmaps']",
        "!has(request.namespace) || request.namespace != 'b'",
        "request.resource.resource != 'pods' || has(request.subResource) || !has(object.metadata.labels.color)",
    ]);
    let more = json!({
        "rules": Vec::from_iter((0..rng.u8(1..4)).map(|_| rule(rng))),
        "namespaceSelector": {"matchExpressions": namespaces},
        "objectSelector": {"matchExpressions": objects},
        "matchConditions": [{"name": "theirs", "expression": expression}],
        "failurePolicy": if rng.u8(..6) == 0 { "Ignore" } else { "Fail" },
        // Four of these never outlast a caller, as a dead webhook here does not hang.
        "timeoutSeconds": 1,
    });
    let mut entry = entry(&format!("{name}.drill.example.com"), config.clone(), more);
    if entry["failurePolicy"] == "Fail" {
        entry["timeoutSeconds"] = 10.into();
    }
    entry
}

impl Workload {
    fn random(
        rng: &mut Rng,
        resource: &'static str,
        namespace: &'static str,
        name: &'static str,
    ) -> Self {
        let mut labels = json!({"app": name});
        rng.choice([None, Some("red"), Some("blue")])
            .unwrap()
            .inspect(|it| labels["color"] = (*it).into());
        let lacks = rng.choice([None, None, Some("configmaps"), Some("secrets")]).unwrap();
        Self {
            resource,
            namespace,
            name,
            labels,
            has_host_network: name == "cni" || name == "hook" && rng.u8(..3) == 0,
            lacks,
        }
    }

    /// With a pod, an account and an EndpointSlice, for the writes that need an object.
    fn create(&self, cluster: &Cluster) -> Vec<String> {
        let Self { resource, namespace, name, labels, .. } = self;
        let mut volumes = Vec::from_iter(
            (*name == "cni")
                .then(|| json!({"name": "cni", "hostPath": {"path": "/etc/cni/net.d"}})),
        );
        volumes.extend(self.lacks.map(|it| match it {
            "secrets" => json!({"name": "v", "secret": {"secretName": "absent"}}),
            _ => json!({"name": "v", "configMap": {"name": "absent"}}),
        }));
        let mut template = pod(name);
        let spec = json!({"hostNetwork": self.has_host_network, "tolerations": [{"operator": "Exists"}], "volumes": volumes, "serviceAccountName": name});
        merge(&mut template, json!({"metadata": {"labels": labels}, "spec": spec}));
        let workload = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": template["spec"]}}});
        let objects = [
            ("apis/apps/v1", *resource, workload),
            ("api/v1", "pods", template),
            ("api/v1", "serviceaccounts", json!({})),
            ("apis/discovery.k8s.io/v1", "endpointslices", json!({"addressType": "IPv4"})),
        ];
        let create = |(root, resource, mut object): (&str, &str, Value)| {
            object["metadata"]["name"] = (*name).into();
            cluster.create(&format!("/{root}/namespaces/{namespace}/{resource}"), &object);
            format!("/{root}/namespaces/{namespace}/{resource}/{name}")
        };
        objects.map(create).into()
    }

    fn can_start(&self, cluster: &Cluster) -> bool {
        let Self { namespace, name, labels, .. } = self;
        let (core, mut fresh) = (format!("/api/v1/namespaces/{namespace}"), pod("fresh"));
        fresh["metadata"]["labels"] = labels.clone();
        let mut writes = vec![
            (CONTROLLER, "POST", format!("{core}/pods"), fresh),
            (
                "system:kube-scheduler",
                "POST",
                format!("{core}/pods/{name}/binding"),
                json!({"metadata": {"name": name}, "target": {"name": "n1"}}),
            ),
            (KUBELET, "POST", format!("{core}/serviceaccounts/{name}/token"), json!({"spec": {}})),
            (
                KUBELET,
                "PATCH",
                format!("{core}/pods/{name}/status"),
                json!({"status": {"message": "m"}}),
            ),
        ];
        writes.extend(self.lacks.map(|it| {
            ("someone", "POST", format!("{core}/{it}"), json!({"metadata": {"name": "absent"}}))
        }));
        let slice =
            format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices/{name}");
        writes.extend(
            (*name != "cni").then(|| (SLICE_CONTROLLER, "PATCH", slice, json!({"ports": []}))),
        );
        are_admitted(cluster, writes)
    }
}

fn are_admitted(cluster: &Cluster, writes: Vec<(&str, &str, String, Value)>) -> bool {
    writes.into_iter().all(|(user, method, path, body)| {
        let groups: &[&str] = if user == KUBELET { &["system:nodes"] } else { &[] };
        let reply =
            cluster.request(Some((user, groups)), method, &format!("{path}?dryRun=All"), &body);
        assert!(
            reply.is_ok() || reply.message().contains("failed calling webhook"),
            "{path}: {}",
            reply.text()
        );
        reply.is_ok()
    })
}

/// Starts what the apiserver lets start, until nothing more does. Returns what is left, as `namespace/name`.
fn play(cluster: &Cluster, workloads: &[Workload], servers: &[Server]) -> BTreeSet<String> {
    let is_down = |it: &&Workload| {
        HOOKS
            .iter()
            .position(|name| *name == it.namespace)
            .is_none_or(|at| !servers[at].is_up.load(Relaxed))
    };
    let (elections, nodes) = ("kube-system/kube-controller-manager", "/*");
    let mut down = BTreeSet::from_iter(
        workloads.iter().filter(is_down).map(|it| format!("{}/{}", it.namespace, it.name)),
    );
    down.extend([elections.into(), nodes.into()]);
    let touch = || json!({"metadata": {"annotations": {"a": "b"}}});
    loop {
        let before = down.len();
        if are_admitted(
            cluster,
            vec![(
                "system:kube-controller-manager",
                "PATCH",
                format!("{LEASES}/kube-system/leases/n1"),
                touch(),
            )],
        ) {
            down.remove(elections);
        }
        let joining = vec![
            (KUBELET, "POST", "/api/v1/nodes".into(), json!({"metadata": {"name": "n2"}})),
            (KUBELET, "PATCH", "/api/v1/nodes/n1/status".into(), touch()),
            (
                "system:serviceaccount:kube-system:node-controller",
                "PATCH",
                "/api/v1/nodes/n1".into(),
                touch(),
            ),
            (
                KUBELET,
                "POST",
                format!("{LEASES}/kube-node-lease/leases"),
                json!({"metadata": {"name": "n2"}}),
            ),
            (KUBELET, "PATCH", format!("{LEASES}/kube-node-lease/leases/n1"), touch()),
        ];
        if are_admitted(cluster, joining) {
            down.remove(nodes);
        }
        for it in workloads {
            let mut needs = vec![elections, nodes];
            needs.extend(["kube-system/cni", "kube-system/coredns"].into_iter().take(
                match it.name {
                    _ if it.has_host_network => 0,
                    "coredns" => 1,
                    _ => 2,
                },
            ));
            let id = format!("{}/{}", it.namespace, it.name);
            if down.contains(&id)
                && needs.iter().all(|it| !down.contains(*it))
                && it.can_start(cluster)
            {
                down.remove(&id);
                HOOKS
                    .iter()
                    .position(|name| *name == it.namespace)
                    .inspect(|at| servers[*at].is_up.store(true, Relaxed));
            }
        }
        if down.len() == before {
            return down;
        }
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_stays_stuck_in_a_generated_cluster_is_exactly_what_drill_said() {
    let outcomes = referee(30, false);
    assert!(outcomes.len() >= 4 && outcomes.contains(&0), "{outcomes:?}");
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn so_it_is_behind_the_lifelines_of_a_guard_that_has_died() {
    let outcomes = referee(8, true);
    assert!(outcomes.len() >= 2, "{outcomes:?}");
}

/// Lets a default guard write its lifelines, and kills it. Returns whether there was any to write.
fn leave_lifelines(cluster: &Cluster, config: &Value) -> bool {
    let guard = Setup::from_chart(cluster, config).start();
    crate::support::wait_until("the guard has settled", || {
        let all = guard.status()["cluster"]["protection"].take();
        let is_settled = |it: &Value| it["state"] != "pending" && it["lifeline"] != false;
        all.as_array().is_some_and(|all| all.len() == HOOKS.len() && all.iter().all(is_settled))
    });
    guard.metric("lifeline", &[]).is_some()
}

/// Returns how many units stayed stuck in each round.
fn referee(rounds: u32, has_guard: bool) -> BTreeSet<usize> {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, cluster) = (Rng::with_seed(seed), Cluster::start());
    let servers = HOOKS.map(|name| server(&cluster, name));
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    for namespace in ["kube-system", "kube-node-lease"] {
        cluster
            .create(&format!("{LEASES}/{namespace}/leases"), &json!({"metadata": {"name": "n1"}}));
    }
    let mut outcomes = BTreeSet::new();
    let config = has_guard.then(|| cluster.grant_chart_rbac("discover.enabled=true"));
    let mut had_lifeline = false;
    for round in 0..rounds {
        let mut workloads = vec![
            Workload::random(&mut rng, "daemonsets", "kube-system", "cni"),
            Workload::random(&mut rng, "deployments", "kube-system", "coredns"),
        ];
        workloads.extend(HOOKS.map(|name| Workload::random(&mut rng, "deployments", name, "hook")));
        let objects = Vec::from_iter(workloads.iter().flat_map(|it| it.create(&cluster)));
        let (mut configurations, mut killed) = (Vec::new(), Vec::new());
        for (name, server) in HOOKS.iter().zip(&servers) {
            cluster.patch(&format!("/api/v1/namespaces/{name}"), &json!({"metadata": {"labels": {"tier": rng.choice([None, Some("1"), Some("2")])}}}));
            configurations.push((
                rng.choice([MUTATING, VALIDATING]).unwrap(),
                name,
                random_entry(&mut rng, name, &server.config),
            ));
            killed.extend((rng.u8(..5) > 0).then_some(*name));
            server.is_up.store(true, Relaxed);
        }
        configurations.iter().for_each(|(kind, name, entry)| {
            drop(cluster.configure(kind, name, std::slice::from_ref(entry)))
        });
        had_lifeline |= config.as_ref().is_some_and(|config| leave_lifelines(&cluster, config));
        cluster.await_admission();

        let run = |flags: &[&str]| {
            Report::read(
                &cluster.run("admin", &[&["drill", "-o", "json"], flags, &killed[..]].concat()),
            )
        };
        let drill = run(&["--guard-down"]);
        let said = drill.json["stuck"].as_array().unwrap().iter();
        let said = BTreeSet::from_iter(said.map(|it| {
            format!("{}/{}", it["namespace"].as_str().unwrap(), it["name"].as_str().unwrap())
        }));
        for (name, server) in HOOKS.iter().zip(&servers) {
            server.is_up.store(!killed.is_empty() && !killed.contains(name), Relaxed);
        }
        let stuck = play(&cluster, &workloads, &servers);
        assert_eq!(said, stuck, "seed {seed}, round {round}: {configurations:?}\n{}", drill.json);
        assert_eq!(
            (drill.code, &drill.json["recovers"]),
            (i32::from(!stuck.is_empty()), &json!(stuck.is_empty()))
        );
        outcomes.insert(stuck.len());
        if has_guard {
            assert!(
                !stuck.contains("/*") && !stuck.contains("kube-system/kube-controller-manager"),
                "{stuck:?}"
            );
            assert!(cluster.try_controllers_pod("kube-system", "guard").is_ok());
            assert!(!run(&[]).json["stuck"].to_string().contains("webhook-guard"));
            servers.iter().for_each(|it| it.is_up.store(true, Relaxed));
            cluster.run("admin", &["release", "--all"]).success();
        }

        servers.iter().for_each(|it| it.is_up.store(true, Relaxed));
        configurations.iter().for_each(|(kind, name, _)| cluster.delete(&format!("{kind}/{name}")));
        objects.iter().for_each(|path| cluster.delete(path));
    }
    assert_eq!(had_lifeline, has_guard);
    outcomes
}
