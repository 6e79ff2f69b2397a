//! Random webhooks, each registered twice: once protected and once not. Wherever the apiserver gets
//! a verdict by itself, it must get the same one through the guard.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{duration, rng};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::guard::{Guard, Setup};
use crate::support::protecting::REPLICA_SET_CONTROLLER;
use crate::support::replicas::Replicas;
use crate::support::wait_until;
use crate::support::webhook::{Fault, by_name};

const WEBHOOKS: usize = 10;
const NAMES: [&str; 3] = ["deny", "mutate", "fine"];

struct Subject {
    name: String,
    replicas: Replicas,
    timeout: u64,
    has_side_effects: bool,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ailment {
    Fault(Fault),
    Frozen,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Allowed,
    Denied,
    Patched,
}

#[derive(Debug, Default)]
struct Tally {
    same: usize,
    same_despite_a_fault: usize,
    excused: usize,
    without_verdict: usize,
    replayed_rounds: usize,
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_working_webhook_loses_nothing() {
    let _turn = super::take_turn();
    let (mut rng, mut tally, end) = (rng(), Tally::default(), Instant::now() + duration(0, 0.5));
    while tally.same == 0 || Instant::now() < end {
        let cluster = Cluster::start();
        let draw = |at| Subject::draw(&cluster, at, rng.fork());
        let (mut subjects, protect): (Vec<_>, Vec<_>) = (0..WEBHOOKS).map(draw).unzip();
        let names: Vec<_> = subjects.iter().map(|it| it.name.as_str()).collect();
        cluster.grant_documented_rbac(&names);
        let setup = Setup::protecting(&cluster, &names, "split").behind_a_service(&cluster);
        let guard = setup.with(json!({"cluster": {"protect": protect}})).start();
        guard.await_state("protected");
        cluster.await_admission();
        let (cluster, guard, tally) = (&cluster, &guard, &std::sync::Mutex::new(&mut tally));
        std::thread::scope(|scope| {
            for subject in &mut subjects {
                scope.spawn(move || (0..3).for_each(|_| subject.round(cluster, guard, tally)));
            }
        });
    }
    println!("{tally:?}");
    assert!(tally.same_despite_a_fault > 0 && tally.same > 3 * tally.excused, "{tally:?}");
    assert!(tally.same > 5 * tally.replayed_rounds, "{tally:?}");
}

/// What happens to the guard, or is done without one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Upheaval {
    Hint,
    Kill,
    StopInAnOutage,
    UninstallAtRest,
    Rescue,
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn nor_does_it_on_standby_when_the_guard_is_killed_stopped_or_uninstalled_or_after_a_rescue() {
    use Upheaval::*;
    let (mut rng, end) = (rng(), Instant::now() + duration(0, 0.5));
    let cluster = Cluster::start();
    let mut subjects = Vec::from_iter((0..5).map(|at| Subject::draw(&cluster, at, rng.fork()).0));
    let names = Vec::from_iter(subjects.iter().map(|it| it.name.clone()));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    cluster.grant_documented_rbac(&names);
    let mut upheavals = [Hint, Kill, StopInAnOutage, UninstallAtRest, Rescue];
    loop {
        rng.shuffle(&mut upheavals);
        for upheaval in upheavals {
            let calm = if upheaval == Hint { "1h" } else { "1s" };
            let setup = Setup::protecting(&cluster, &names, "standby");
            let guard = setup.with(json!({"cluster": {"disengageAfter": calm}})).start();
            let await_engaged = |count| {
                wait_until("it has settled", || guard.metric("engaged", &[]) == Some(count))
            };
            guard.await_state("protected");
            let mut pods = Vec::from_iter(subjects.iter_mut().flat_map(|it| &mut it.replicas.pods));
            let mut running = None;
            match upheaval {
                Hint => {
                    wait_until("a hint engages it", || {
                        cluster.forge_failed_call("kube-system", "a.b.c");
                        guard.metric("engaged", &[]) == Some(5.0)
                    });
                    running = Some(guard);
                }
                Kill | UninstallAtRest => {
                    await_engaged(0.0);
                    guard.await_state("protected");
                    if upheaval == UninstallAtRest {
                        cluster.run("admin", &["release", "--all"]).success();
                    }
                    drop(guard);
                }
                StopInAnOutage | Rescue => {
                    pods.iter_mut().for_each(|pod| pod.inject(Fault::Expired));
                    await_engaged(5.0);
                    if upheaval == Rescue {
                        drop(guard);
                        cluster.run("admin", &[&["rescue"], &names[..]].concat()).success();
                    } else {
                        guard.process.signal("TERM");
                        guard.await_line("\"stopped\"");
                    }
                }
            }
            pods.iter_mut().for_each(|pod| pod.cure());
            cluster.await_admission();
            std::thread::scope(|scope| {
                for subject in &mut subjects {
                    scope.spawn(|| subject.assert_every_verdict_stands(&cluster, upheaval));
                }
            });
            running.iter().for_each(|guard| guard.process.signal("TERM"));
            running.iter().for_each(|guard| drop(guard.await_line("\"stopped\"")));
        }
        if Instant::now() > end {
            return;
        }
    }
}

impl Subject {
    fn assert_every_verdict_stands(&mut self, cluster: &Cluster, upheaval: Upheaval) {
        let delay =
            Duration::from_millis(self.timeout * 10 * self.rng.choice([0, 20, 45]).unwrap());
        self.replicas
            .pods
            .iter()
            .for_each(|pod| pod.answer(move |seen| by_name(seen).after(delay)));
        for (user, name) in [None, Some(REPLICA_SET_CONTROLLER)]
            .into_iter()
            .flat_map(|user| NAMES.map(|name| (user, name)))
        {
            let [direct, guarded] =
                ["direct-", ""].map(|way| self.ask_as(user, cluster, way, name));
            assert!(
                direct.is_some() && guarded == direct,
                "{upheaval:?}, {}, {user:?}: {guarded:?}, not {direct:?}",
                self.name
            );
        }
    }

    /// With its item for `protect`.
    fn draw(cluster: &Cluster, at: usize, mut rng: fastrand::Rng) -> (Self, Value) {
        let name = format!("hook{at}");
        let replicas = Replicas::start(cluster, &name, rng.usize(1..=4));
        let (timeout, has_side_effects) = (rng.u64(2..=5), rng.u8(..5) == 0);
        // More of these, and the time budget would cut nearly every wait.
        let (kind, path) = if at < 3 { (MUTATING, "/mutate") } else { (VALIDATING, "/") };
        for name in [name.clone(), format!("direct-{name}")] {
            let more = json!({
                "timeoutSeconds": timeout,
                "sideEffects": if has_side_effects { "NoneOnDryRun" } else { "None" },
                "objectSelector": {"matchLabels": {"hook": name}},
            });
            cluster.configure(kind, &name, &[entry("a.b.c", replicas.client_config(path), more)]);
        }
        let max_wait = (rng.u8(..6) == 0).then_some("1s");
        let protect = json!({"mode": rng.choice(["split", "inline"]), "maxWait": max_wait});
        (Self { name, replicas, timeout, has_side_effects, rng }, protect)
    }

    /// On a busy machine an answer can miss the guard's wait by chance. A fault of the guard's shows each time.
    fn round(&mut self, cluster: &Cluster, guard: &Guard, tally: &std::sync::Mutex<&mut Tally>) {
        let rng = self.rng.clone();
        let mut losses = Vec::new();
        while let Err(loss) = self.play(cluster, guard, tally) {
            losses.push(loss);
            assert!(losses.len() < 3, "a verdict was lost each time: {losses:#?}");
            tally.lock().unwrap().replayed_rounds += 1;
            self.rng = rng.clone();
        }
    }

    /// The error tells of a request that was bypassed, though the apiserver got a verdict by itself.
    fn play(
        &mut self,
        cluster: &Cluster,
        guard: &Guard,
        tally: &std::sync::Mutex<&mut Tally>,
    ) -> Result<(), String> {
        self.replicas.pods.iter_mut().for_each(|pod| pod.cure());
        wait_until("both ways are back", || {
            let is_up = |it: &Value| it["healthy"] == true;
            self.listed(guard, "/routes")["endpoints"].as_array().unwrap().iter().all(is_up)
                && self.ask(cluster, "", "deny").and(self.ask(cluster, "direct-", "deny")).is_some()
        });
        let percent = self.rng.choice([0, 0, 20, 45, 70, 90, 130]).unwrap();
        let delay = Duration::from_millis(self.timeout * 10 * percent);
        let mut ailments = Vec::new();
        for pod in &mut self.replicas.pods {
            use Fault::*;
            pod.answer(move |seen| by_name(seen).after(delay));
            let faults = [Refused, Reset, BlackHoled, Hung, Http500, Html, Expired, RegeneratedCa];
            let all = faults.map(Ailment::Fault).into_iter().chain([Ailment::Frozen; 2]);
            let ailment = self.rng.choice(Vec::from_iter(all)).filter(|_| self.rng.u8(..3) == 0);
            match ailment {
                Some(Ailment::Fault(fault)) => pod.inject(fault),
                Some(Ailment::Frozen) => pod.freeze(true),
                None => {}
            }
            ailments.extend(ailment);
        }

        let is_unread = |it: &Ailment| {
            !matches!(
                it,
                Ailment::Frozen | Ailment::Fault(Fault::Hung | Fault::Http500 | Fault::Html)
            )
        };
        // A call goes to one pod where it has side effects, and else to three, half a second apart.
        let losers = ailments.iter().filter(|it| !is_unread(it)).count();
        let may_be_lost = losers >= if self.has_side_effects { 1 } else { 3 };
        let detours = Duration::from_millis(500) * ailments.len() as u32;
        let whole = (ailments.len() > 1).then(|| Duration::from_millis(self.timeout * 1000 + 750));
        // The guard needs a moment of its own, more so on a busy machine.
        let needed = delay + detours + Duration::from_millis(200);
        let is_cut = self.reported_wait(guard).or(whole).is_some_and(|wait| needed >= wait);
        // The first wave meets the faults unknown, and the second meets what the guard made of them.
        for wave in 0..2 {
            let this = &*self;
            let verdicts = std::thread::scope(|scope| {
                let ask = |way, name| scope.spawn(move || this.ask(cluster, way, name));
                let asking = NAMES.map(|name| [ask("direct-", name), ask("", name)]);
                asking.map(|pair| pair.map(|it| it.join().unwrap()))
            });
            let mut tally = tally.lock().unwrap();
            for [direct, guarded] in verdicts {
                if direct.is_none() {
                    tally.without_verdict += 1;
                } else if guarded.is_none() && (is_cut || may_be_lost) {
                    tally.excused += 1;
                } else {
                    let Self { name, timeout, replicas, .. } = &*self;
                    let pods = replicas.pods.len();
                    let case = format!(
                        "{name}, wave {wave}: {delay:?} of {timeout}s, {ailments:?} of {pods}"
                    );
                    if guarded.is_none() {
                        return Err(case);
                    }
                    assert_eq!(guarded, direct, "{case}");
                    tally.same += 1;
                    tally.same_despite_a_fault += usize::from(!ailments.is_empty());
                }
            }
        }
        Ok(())
    }

    /// Not as a dry run, which could always be repeated.
    fn ask(&self, cluster: &Cluster, way: &str, name: &str) -> Option<Verdict> {
        self.ask_as(None, cluster, way, name)
    }

    fn ask_as(
        &self,
        user: Option<&str>,
        cluster: &Cluster,
        way: &str,
        name: &str,
    ) -> Option<Verdict> {
        let mut pod = pod(&format!("{name}-{}", fastrand::u64(..)));
        pod["metadata"]["labels"] = json!({"hook": format!("{way}{}", self.name)});
        match cluster.request(
            user.map(|user| (user, &[][..])),
            "POST",
            "/api/v1/namespaces/kube-system/pods",
            &pod,
        ) {
            reply if reply.is_denial() => Some(Verdict::Denied),
            reply if reply.is_bypass() => None,
            reply if !reply.is_ok() => {
                assert!(!way.is_empty(), "a critical request was refused: {}", reply.message());
                None
            }
            reply if reply.text().contains("mutated") => Some(Verdict::Patched),
            _ => Some(Verdict::Allowed),
        }
    }

    /// The wait that `status` gives, where that is less than the webhook's own.
    fn reported_wait(&self, guard: &Guard) -> Option<Duration> {
        let protection = self.listed(guard, "/cluster/protection").to_string();
        let wait = protection.split_once("critical requests wait ")?.1.split(' ').next()?;
        Some(wait.parse::<jiff::SignedDuration>().unwrap().unsigned_abs())
    }

    fn listed(&self, guard: &Guard, list: &str) -> Value {
        let is_it = |it: &&Value| {
            it["name"].as_str().or(it["configuration"].as_str()).unwrap().split('/').next()
                == Some(&self.name)
        };
        guard
            .status()
            .pointer(list)
            .unwrap()
            .as_array()
            .unwrap()
            .iter()
            .find(is_it)
            .unwrap()
            .clone()
    }
}
