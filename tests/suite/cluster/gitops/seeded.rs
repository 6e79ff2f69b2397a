//! Random sequences of what owners do. `OWNER_SEEDS=N` runs that many.

use serde_json::{Value, json};

use super::{HOOK, SPLIT, Site};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING};
use crate::support::guard::{Guard, merge};
use crate::support::protecting::CANARY;
use crate::support::wait_until;

const STEPS: usize = 20;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// The vendor's manifest, with or without a rendered condition.
    Owner(&'static str, bool),
    /// The vendor's manifest with one more resource, written whole or made anew.
    Widen(&'static str),
    Backup,
    Restore,
    Delete,
    Edit,
    Stop,
    /// The chart is applied, and its pod starts.
    Sync,
    Prune,
    Rescue,
    Release,
}

struct World {
    site: Site,
    rng: fastrand::Rng,
    values: String,
    rendered: Value,
    guard: Option<Guard>,
    /// What was applied, while the guard is installed.
    manifests: Option<String>,
    is_rescued: bool,
    backup: (Vec<(&'static str, Value)>, bool),
}

#[test]
#[ignore = "needs kube-apiserver, kube-controller-manager, helm and kubectl: run `make test`"]
fn whatever_owners_do_a_healthy_webhook_is_skipped_only_for_a_reason_that_doctor_reports() {
    let seeds = std::env::var("OWNER_SEEDS").map_or(3, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let mut world = World::new(seed);
        let _collector = world.site.garbage_collector();
        for _ in 0..STEPS {
            let step = world.pick();
            eprintln!("seed {seed}: {step:?}");
            world.take(step);
            // Some steps come before the last one has settled.
            if world.rng.u8(..3) > 0 {
                world.check();
            }
        }
        world.take(Step::Release);
        let is_shipped = world.site.cluster.condition(VALIDATING, "hook").is_some();
        assert!(
            !is_shipped || world.site.cluster.get(HOOK).text().contains("webhook-guard-rendered")
        );
        world.take(Step::Owner("replace", false));
        world.take(Step::Release);
        world.site.assert_clean();
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let with_policies = (seed % 3 == 2).then(Cluster::with_mutating_policies).flatten();
        let has_policy = with_policies.is_some();
        let site = Site::on(with_policies.unwrap_or_else(Cluster::start), json!({}));
        let values =
            [SPLIT, "discover.mode=split", "discover.mode=standby"][seed as usize % 3].to_owned();
        let manifests = Some(site.sync(&values));
        let guard = Some(site.protected_by(site.start_guard()));
        if has_policy {
            site.cluster.contest(VALIDATING, "hook");
        }
        let rendered =
            site.cluster.run("admin", &["render", "hook", "--only", "values"]).success().stdout;
        let (rendered, backup) =
            (serde_saphyr::from_str(&rendered).unwrap(), (site.backup(), false));
        Self {
            site,
            rng: fastrand::Rng::with_seed(seed),
            values,
            rendered,
            guard,
            manifests,
            is_rescued: false,
            backup,
        }
    }

    fn pick(&mut self) -> Step {
        use Step::*;
        let tool = ["apply", "apply --server-side --force-conflicts", "replace", "replace --force"];
        let owner = Owner(self.rng.choice(tool).unwrap(), self.rng.u8(..3) == 0);
        let widen = Widen(self.rng.choice(&tool[2..]).unwrap());
        let steps = [
            owner, owner, owner, widen, widen, Backup, Restore, Restore, Delete, Delete, Edit,
            Edit, Stop, Sync, Sync, Sync, Prune, Prune, Rescue, Release,
        ];
        self.rng.choice(steps).unwrap()
    }

    fn take(&mut self, step: Step) {
        let Self { site, rng, .. } = self;
        let twin = format!("{HOOK}--guard");
        let others = [
            format!("{MUTATING}/{CANARY}"),
            format!("{VALIDATING}/0--webhook-guard-witness"),
            "/api/v1/namespaces/kube-system/secrets/webhook-guard-ca".into(),
        ];
        let ours = if rng.bool() { &twin } else { rng.choice(&others).unwrap() };
        match step {
            Step::Owner(tool, ships) => {
                let mut more = json!({"timeoutSeconds": rng.u8(5..9)});
                merge(&mut more, if ships { self.rendered.clone() } else { json!({}) });
                // A replace can lose a race with the guard.
                wait_until("it is applied", || {
                    site.kubectl(tool, &site.vendors(more.clone())).code == 0
                });
            }
            Step::Widen(tool) => {
                let was_wide = site.cluster.get(HOOK).json()["webhooks"][0]["rules"]
                    .to_string()
                    .contains("leases");
                let rule = json!({"apiGroups": ["", "coordination.k8s.io"], "resources": ["pods", "leases"]});
                let wide = site.vendors(json!({"rules": [rule]}));
                wait_until("it is applied", || site.kubectl(tool, &wide).code == 0);
                let lease = json!({"metadata": {"name": "deny-me"}});
                let path = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?dryRun=All";
                let scheduler = Some(("system:kube-scheduler", &[][..]));
                wait_until("the webhook is asked about what is new", || {
                    was_wide || site.cluster.request(scheduler, "POST", path, &lease).is_denial()
                });
            }
            Step::Backup => self.backup = (site.backup(), self.is_rescued),
            Step::Restore => {
                site.restore(&self.backup.0);
                self.is_rescued = self.backup.1;
            }
            // What is not there, or has no such field, stays as it is.
            Step::Delete => drop(site.cluster.request(None, "DELETE", ours, &Value::Null)),
            Step::Edit => {
                let edits = [
                    ("/metadata/annotations", json!({})),
                    ("/metadata/annotations/webhook-guard~1twin", json!("{")),
                    ("/metadata/ownerReferences", json!([])),
                    ("/webhooks", json!([])),
                    ("/webhooks/0/rules", json!([])),
                    ("/webhooks/0/clientConfig/url", json!("https://127.0.0.1:1")),
                    ("/webhooks/0/matchConditions/0/expression", json!("false")),
                ];
                let (path, value) = rng.choice(edits).unwrap();
                eprintln!("  {ours} {path}");
                site.cluster.request(
                    None,
                    "PATCH",
                    ours,
                    &json!([{"op": "replace", "path": path, "value": value}]),
                );
            }
            Step::Stop => self.guard = None,
            Step::Sync => {
                self.manifests = Some(site.sync(&self.values));
                self.guard = self.guard.take().or_else(|| Some(site.start_guard()));
            }
            Step::Prune => {
                self.manifests.take().inspect(|it| drop(site.kubectl("delete", it).success()));
                self.guard = None;
            }
            Step::Rescue => {
                site.cluster.run("admin", &["rescue", "hook"]).success();
                self.is_rescued = true;
            }
            Step::Release => {
                // As after the hook, the pod goes too.
                self.guard = None;
                site.cluster.run("admin", &["release", "--all"]).success();
                self.is_rescued = false;
            }
        }
    }

    fn check(&mut self) {
        let site = &self.site;
        site.await_collection();
        let is_down = self.manifests.is_some() && self.guard.is_none();
        if let Some(guard) = &self.guard {
            wait_until("the guard has settled, and the webhook is asked", || {
                let before = site.cluster.versions();
                site.cluster.await_admission();
                let state = guard.status()["cluster"]["protection"][0]["state"].clone();
                let condition =
                    site.cluster.get(HOOK).json()["webhooks"][0]["matchConditions"].take();
                let mut conditions = condition.as_array().into_iter().flatten();
                (state == "protected" || state == "contested")
                    && conditions.all(|it| it.to_string().contains("authorizer"))
                    && site.is_asked()
                    && site.cluster.versions() == before
            });
            self.is_rescued = false;
            return;
        }
        site.cluster.await_admission();
        if !is_down && !self.is_rescued {
            wait_until("the webhook is asked", || site.is_asked());
        } else if !site.is_asked() {
            let report =
                site.cluster.run("admin", &["doctor", "--via", "direct", "-o", "json"]).stdout;
            assert!(
                report.contains("twin-stale") || report.contains("protection-incomplete"),
                "{report}"
            );
        }
    }
}
