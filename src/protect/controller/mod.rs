//! The loop behind `serve`'s `cluster` section. Every replica runs it; none leads.

mod helpers;
mod standing;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kube::Client;
use tokio::sync::{Notify, watch};

use self::helpers::Helpers;
use self::standing::{Position, Standing};
use self::writer::Writer;
use super::marks::{self, Record};
use super::plan::{self, Intent, State, Step, Wanted};
use super::report::{ClusterStatus, Reporter};
use super::wanted::Goal;
use super::{Canary, inline, routes};
use crate::config::Mode;
use crate::k8s::{Configuration, Configurations, Key, Services, Snapshot};
use crate::proxy::{Origin, Proxy};
use crate::route::Target;
use crate::sync::{Lock, Task};

/// What the rest of the guard sees of the loop.
#[derive(Default)]
pub struct Shared {
    pub status: Mutex<ClusterStatus>,
    /// True once every route is known and a certificate is in place.
    pub is_synced: watch::Sender<bool>,
}

struct Controller {
    proxy: Arc<Proxy>,
    shared: Arc<Shared>,
    configurations: Configurations,
    services: Services,
    helpers: Helpers,
    standing: Standing,
    writer: Writer,
    reporter: Reporter,
    seed: String,
}

/// Why a configuration is not acted on yet.
type Holds = BTreeMap<Key, (State, String)>;

/// Changes wake the loop at once; this is for what only time changes.
const TICK: Duration = Duration::from_secs(1);

pub fn start(
    client: Client,
    mut goals: watch::Receiver<Arc<Goal>>,
    proxy: Arc<Proxy>,
    shared: Arc<Shared>,
) -> std::io::Result<Task> {
    let changed = Arc::new(Notify::new());
    let mut controller = Controller {
        configurations: Configurations::all(&client, &changed),
        services: Services::new(client.clone(), changed.clone()),
        helpers: Helpers::start(&client, &goals, &changed),
        standing: Standing::default(),
        writer: Writer::new(client.clone(), changed.clone()),
        reporter: Reporter::new(client),
        seed: super::wanted::random_seed()?,
        proxy,
        shared,
    };
    Ok(Task::spawn(async move {
        loop {
            let goal = goals.borrow_and_update().clone();
            controller.turn(&goal);
            tokio::select! {
                () = changed.notified() => {}
                Ok(()) = goals.changed() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }))
}

impl Controller {
    /// Never waits: writes run beside the loop, so a slow one delays no repair.
    fn turn(&mut self, goal: &Goal) {
        let mut status =
            ClusterStatus { reachable: goal.address().map(|_| false), ..ClusterStatus::default() };
        status.problems.extend(
            self.configurations
                .trouble()
                .map(|trouble| format!("webhook configurations cannot be watched: {trouble}")),
        );
        if self.configurations.is_synced() {
            self.reconcile(goal, &mut status);
        }
        let mut published = self.shared.status.locked();
        for problem in
            status.problems.iter().filter(|problem| !published.problems.contains(problem))
        {
            tracing::warn!(problem, "trouble in the cluster");
        }
        *published = status;
    }

    fn reconcile(&mut self, goal: &Goal, status: &mut ClusterStatus) {
        let now = Instant::now();
        self.writer.collect(now);
        let cluster = self.configurations.snapshot();
        let records = goal.records(&cluster);
        self.proxy.answer_canary_at(Canary::path(&goal.cluster.name));
        // Routes come before writes, so that this replica knows every twin that it is about to use.
        let mut holds = self.publish_routes(goal, &cluster, &records);
        let position = self.standing.advance(
            goal,
            &cluster,
            &records,
            &self.helpers,
            &self.proxy.serving,
            status,
        );
        if position.has_certificate && holds.values().all(|(state, _)| *state != State::Pending) {
            self.shared.is_synced.send_replace(true);
        }
        let canary_trouble = self
            .writer
            .trouble(&Canary::key(&goal.cluster.name))
            .filter(|_| position.canary_write.is_some());
        status.problems.extend(
            canary_trouble.iter().map(|trouble| format!("the canary cannot be written: {trouble}")),
        );

        let mut intents = goal.intents(&records, position.stamp, position.cnis.as_ref());
        for (key, intent) in &mut intents {
            if let Some(hold) = canary_trouble
                .clone()
                .map(|trouble| (State::Refused, trouble))
                .or(position.hold.clone())
            {
                holds.insert(key.clone(), hold);
            }
            if matches!(intent, Intent::Withdraw(_)) {
                holds.remove(key);
            }
            if holds.contains_key(key) {
                *intent = intent.clone().on_hold();
            }
            if self.writer.observe_reverts(key, cluster.get(key).map(|live| &**live), now) {
                *intent = intent.clone().contested();
            }
        }
        let wanted =
            Wanted { intents, ca_bundle: position.ca_bundle.clone(), seed: self.seed.clone() };
        let mut steps = plan::plan(&cluster, &wanted);
        for step in &mut steps {
            self.settle(step, &holds, &records, &position);
        }
        if self.configurations.trouble().is_none() {
            self.writer.submit(position.canary_write, &steps, &cluster, now);
        }
        steps.extend(
            observed(goal, &cluster).filter(|step| !wanted.intents.contains_key(&step.key)),
        );
        status.protection = self.reporter.report(&steps, &cluster);
    }

    /// Adds to a step what the plan cannot know.
    fn settle(
        &self,
        step: &mut Step,
        holds: &Holds,
        records: &BTreeMap<Key, Record>,
        position: &Position,
    ) {
        let is_held_twin =
            records.get(&step.key).is_some_and(|record| record.made_by == marks::Maker::Guard);
        if let Some((state, why)) = holds
            .get(&step.key)
            .filter(|_| !is_held_twin && matches!(step.state, State::Pending | State::Protected))
        {
            (step.state, step.why) = (*state, why.clone());
        }
        if position.is_standing_down {
            (step.state, step.why, step.write) = (
                State::Released,
                "`release --all` was run; restart the guard to protect again".into(),
                None,
            );
        }
        if let Some(trouble) = self.writer.trouble(&step.key).filter(|_| step.write.is_some()) {
            (step.state, step.why) = (State::Refused, trouble);
        }
    }

    fn publish_routes(
        &mut self,
        goal: &Goal,
        cluster: &Snapshot,
        records: &BTreeMap<Key, Record>,
    ) -> Holds {
        let keys: BTreeSet<_> = goal
            .cluster
            .protect
            .iter()
            .flat_map(|protect| Key::both(&protect.name))
            .chain(records.keys().cloned())
            .collect();
        let lives =
            keys.iter().filter_map(|key| cluster.get(key)).filter(|live| !marks::is_ours(live));
        let originals: Vec<Configuration> =
            lives.map(|live| inline::restore(live, records.get(&live.key)).original).collect();
        let services = || {
            originals.iter().flat_map(|o| {
                o.entries
                    .iter()
                    .filter_map(|entry| Some((&o.key, entry.client_config.service.as_ref()?)))
            })
        };
        self.services
            .watch_only(services().map(|(_, service)| service.namespace.clone()).collect());

        // Protecting a webhook that the guard cannot find would bypass it while it is healthy.
        let hold = |(key, service): (&Key, _)| match self.services.resolve(service) {
            Ok(Some(_)) => None,
            Ok(None) => {
                Some((key.clone(), (State::Pending, "its Service is being looked up".to_owned())))
            }
            Err(trouble) => Some((
                key.clone(),
                (State::Refused, format!("its Service cannot be looked up: {trouble}")),
            )),
        };
        let holds: Holds = services().filter_map(hold).collect();
        let resolve = |service: &_| {
            self.services
                .resolve(service)
                .ok()
                .flatten()
                .unwrap_or_else(|| Target::Nowhere("its Service cannot be looked up".into()))
        };
        let known = originals.iter().filter(|original| {
            records.contains_key(&original.key) || !holds.contains_key(&original.key)
        });
        let routes = known
            .flat_map(|original| routes::of(original, records.get(&original.key), goal, resolve));
        self.proxy.router.publish(Origin::Cluster, routes.collect());
        holds
    }
}

fn observed<'a>(goal: &'a Goal, cluster: &'a Snapshot) -> impl Iterator<Item = Step> + 'a {
    let keys = goal
        .cluster
        .protect
        .iter()
        .filter(|protect| protect.mode == Mode::Observe)
        .flat_map(|protect| Key::both(&protect.name));
    keys.map(|key| {
        let (state, why) = if cluster.contains_key(&key) {
            (State::Observed, "it is only probed")
        } else {
            (State::Missing, "it does not exist")
        };
        Step { key, state, why: why.into(), write: None, warnings: Vec::new() }
    })
}
