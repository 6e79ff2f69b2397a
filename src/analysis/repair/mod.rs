//! Plans `repair`, by comparing what is served, what Secrets hold and what each `caBundle` trusts.
//!
//! A CA is added only if it signed what an endpoint serves, and only from that endpoint's own Secret
//! or from one that an administrator named. Anything could answer at an endpoint's address.

mod sources;

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::{Value, json};

pub use self::sources::{SecretName, Secrets, mounted_at};
use super::drill::Subject;
use super::start::{self, Write};
use super::{Context, Criteria, restorers};
use crate::admission::Envelope;
use crate::model::objects::Meta;
use crate::model::{
    CallTarget, ClientConfig, DialResult, Object, Place, Role, ServiceRef, Snapshot,
};
use crate::text::first_few;
use crate::trust::{Certificate, Summary};

#[derive(Default)]
pub struct Plan {
    /// What was compared.
    pub seen: Vec<String>,
    pub additions: Vec<Addition>,
    pub restarts: Vec<Restart>,
    /// The CAs to add once a restarted pod serves what they signed.
    pub later: Vec<Summary>,
    /// What is wrong and has no safe repair.
    pub obstacles: Vec<String>,
    pub saw_certificate: bool,
}

/// CAs for one object's bundles.
pub struct Addition {
    pub object: Object,
    pub what: String,
    /// Their fingerprints.
    pub cas: Vec<String>,
    pub patch: Value,
    pub undo: String,
    /// The managers of the object that would undo the addition.
    pub owners: Vec<String>,
}

pub struct Restart {
    pub service: ServiceRef,
    pub pod: Meta,
    pub owner: Subject,
    /// What its Secret holds, and so what its replacement should serve.
    pub expected: Summary,
    /// The request with which its owner would create a replacement.
    pub creation: Envelope,
    /// The configuration for which this is the last working pod, if that configuration must admit
    /// the replacement.
    pub last_of: Option<String>,
}

/// The certificate that one address served.
pub struct Served {
    pub leaf: Summary,
    /// Why some bundle does not trust it, and its whole chain.
    pub problem: Option<(String, Vec<Certificate>)>,
}

/// How one untrusted endpoint can be mended.
enum Cure<'a> {
    Add(&'a SecretName, &'a Certificate),
    /// Holds the Secret's certificate, and also its CA if some bundle lacks that.
    Restart(&'a Certificate, Option<&'a Certificate>),
}

/// One Service, or one URL's host.
struct Server<'a> {
    context: &'a Context<'a>,
    targets: &'a [CallTarget],
    name: String,
    served: BTreeMap<Place, Served>,
    secrets: &'a Secrets,
}

/// The Services that the objects of this name call, each with everything that calls it.
pub fn callers(snapshot: &Snapshot, name: &str) -> Vec<Vec<CallTarget>> {
    let mut all = snapshot.call_targets();
    all.retain(|target| !matches!(target.role, Role::Guard | Role::Aggregated { verifies: false }));
    let server =
        |target: &CallTarget| target.config.destination().ok().map(|destination| destination.host);
    let own = BTreeSet::from_iter(
        all.iter().filter(|target| target.object.name == name).filter_map(server),
    );
    // A URL's host may front unrelated webhooks.
    all.retain(|target| {
        server(target).is_some_and(|host| own.contains(&host))
            && (target.config.service.is_some() || target.object.name == name)
    });
    let by_server = all.into_iter().into_group_map_by(server).into_iter();
    by_server.sorted_by(|a, b| a.0.cmp(&b.0)).map(|(_, targets)| targets).collect()
}

pub fn plan(snapshot: &Snapshot, criteria: &Criteria, name: &str, secrets: &Secrets) -> Plan {
    let context = &Context::new(snapshot, criteria);
    let mut plan = Plan::default();
    for targets in &callers(snapshot, name) {
        let name = targets[0].config.destination().unwrap_or_default().host;
        Server { context, targets, name, served: served(snapshot, targets), secrets }
            .plan(&mut plan);
    }
    plan
}

/// Each place that showed a certificate.
pub fn served(snapshot: &Snapshot, targets: &[CallTarget]) -> BTreeMap<Place, Served> {
    let mut all = BTreeMap::new();
    for dial in targets.iter().flat_map(|target| snapshot.dials_for(target)) {
        if let (Some(DialResult::Served(seen)), false) =
            (snapshot.dials.get(&dial), matches!(dial.place, Place::ClusterIp(_)))
            && let Some(leaf) = seen.chain.first().cloned()
        {
            let served = all.entry(dial.place).or_insert(Served { leaf, problem: None });
            let problem = seen.problem.as_ref().map(|why| (why.cause(), seen.untrusted.clone()));
            served.problem = served.problem.take().or(problem);
        }
    }
    all
}

impl<'a> Server<'a> {
    fn plan(&self, plan: &mut Plan) {
        plan.saw_certificate |= !self.served.is_empty();
        let mut needed = Vec::new();
        for (place, Served { leaf, problem }) in &self.served {
            let Some((why, chain)) = problem else {
                plan.seen.push(format!("{place} serves {}; every caBundle trusts it", shown(leaf)));
                continue;
            };
            plan.seen.push(format!("{place} serves {}; NOT trusted: {why}", shown(leaf)));
            match self.cure(place, chain) {
                Ok(Cure::Add(secret, ca)) => {
                    plan.seen.push(self.origin(secret));
                    needed.push((chain, ca));
                }
                Ok(Cure::Restart(held, ca)) => {
                    let held = held.summary();
                    let ca = ca.map(Certificate::summary);
                    match restart(self.context, self.targets, place, (&held, self.served.len() == 1)) {
                        Ok(restart) => {
                            plan.seen.push(format!("its Secret holds {}", shown(&held)));
                            plan.restarts.push(restart);
                            plan.later.extend(ca.filter(|ca| !plan.later.contains(ca)));
                        }
                        Err(why) => plan.obstacles.push(format!(
                            "{place} serves a stale certificate, but {why}; restart that server yourself"
                        )),
                    }
                }
                Err(why) => plan.obstacles.push(format!("{place}: {why}")),
            }
        }
        for of_one_object in self.targets.chunk_by(|a, b| a.object == b.object) {
            let lacks = |target: &CallTarget, chain| !self.is_trusted_by(target, chain);
            let lacking = of_one_object
                .iter()
                .filter(|target| needed.iter().any(|need| lacks(target, need.0)));
            let cas = needed
                .iter()
                .filter(|need| of_one_object.iter().any(|target| lacks(target, need.0)));
            let cas = Vec::from_iter(cas.map(|(_, ca)| *ca).unique_by(|ca| &ca.der));
            if !cas.is_empty() {
                plan.additions.push(addition(self.context, &Vec::from_iter(lacking), &cas));
            }
        }
    }

    /// The error says why there is no safe cure.
    fn cure(&self, place: &Place, chain: &[Certificate]) -> Result<Cure<'a>, String> {
        let Self { secrets, name, .. } = self;
        let now = self.context.snapshot.now;
        let own = self.own_secrets(place);
        let believed = &(&own | &secrets.given) | &secrets.injected;
        if let Some((secret, ca)) = secrets.ca_for(&believed, (chain, name), now) {
            return Ok(Cure::Add(secret, ca));
        }
        let held = match &secrets.held(&own, name)[..] {
            [] => {
                return Err(format!(
                    "no Secret that can be believed has its CA or a certificate for {name}, and a certificate is never trusted because it was served. If you know the Secret with its CA, name it with --secret"
                ));
            }
            [held] => *held,
            several => {
                let secrets = first_few(several.iter().map(|held| &held.secret.1).unique(), 4);
                return Err(format!(
                    "its pod mounts several certificates for {name}, in {secrets}"
                ));
            }
        };
        let is_stale = held.chain.first() != chain.first();
        let is_trusted = self.targets.iter().all(|target| self.is_trusted_by(target, held.chain));
        let ca = secrets.ca_for(&believed, (held.chain, name), now).map(|(_, ca)| ca);
        match held.chain.first() {
            Some(leaf) if is_stale && is_trusted => Ok(Cure::Restart(leaf, None)),
            Some(leaf) if is_stale && ca.is_some() => Ok(Cure::Restart(leaf, ca)),
            _ => Err(format!(
                "no CA in the Secret {} makes its certificate good for {name}; have its issuer renew it",
                held.secret.1
            )),
        }
    }

    /// If some endpoints are trusted, a pod that mounts a different Secret from theirs may be an
    /// intruder's.
    fn own_secrets(&self, place: &Place) -> BTreeSet<SecretName> {
        let mounted = |place| mounted_at(self.context.snapshot, self.targets, place);
        let trusted = self.served.iter().filter(|(_, served)| served.problem.is_none());
        let theirs = trusted.map(|(place, _)| mounted(place)).reduce(|a, b| &a | &b);
        theirs.map_or(mounted(place), |theirs| &mounted(place) & &(&theirs | &self.secrets.given))
    }

    fn is_trusted_by(&self, target: &CallTarget, chain: &[Certificate]) -> bool {
        let bundle = target.config.bundle().unwrap_or_default();
        sources::trusts(&bundle, (chain, &self.name), self.context.snapshot.now)
    }

    fn origin(&self, secret @ (namespace, name): &SecretName) -> String {
        let line = format!("the Secret {namespace}/{name} holds the CA that signed it");
        if self.secrets.injected.contains(secret) {
            format!(
                "{line}. An annotation asks cert-manager's CA injector to copy that, so the injector is not doing its job: check its pods"
            )
        } else {
            line
        }
    }
}

/// All of `targets` belong to one object.
fn addition(context: &Context<'_>, targets: &[&CallTarget], cas: &[&Certificate]) -> Addition {
    let snapshot = context.snapshot;
    let object = &targets[0].object;
    let live = snapshot
        .configurations
        .values()
        .find(|configuration| Object::from(&configuration.key) == *object);
    let mut patch = Vec::new();
    let mut undo = Vec::new();
    for target in targets {
        // Under `inline` the stored bundle is the guard's, which passes on what is added to it.
        let entry =
            live.and_then(|live| live.entries.iter().find(|entry| entry.name == target.entry));
        let ClientConfig { ca_bundle: old, .. } =
            entry.map_or(&target.config, |entry| &entry.client_config);
        let mut pem =
            BASE64_STANDARD.decode(old.as_deref().unwrap_or_default()).unwrap_or_default();
        pem.extend(pem.last().is_some_and(|byte| *byte != b'\n').then_some(b'\n'));
        pem.extend(cas.iter().flat_map(|ca| ca.pem().into_bytes()));
        patch.extend(old.as_ref().map(
            |bundle| json!({"op": "test", "path": format!("{}/caBundle", target.pointer), "value": bundle}),
        ));
        patch.extend(target.patch("caBundle", Some(&BASE64_STANDARD.encode(pem))));
        undo.extend(target.patch("caBundle", old.as_deref()));
    }
    let crds = if targets[0].role == Role::Conversion { &snapshot.crds[..] } else { &[] };
    let whole = crds
        .iter()
        .map(|crd| &crd.metadata)
        .chain(snapshot.api_services.iter().map(|api_service| &api_service.metadata))
        .find(|metadata| metadata.name == object.name);
    let metadata = snapshot.metadata.get(object).or(whole);
    let managers = metadata
        .into_iter()
        .flat_map(|metadata| restorers::marked(context, metadata))
        .map(|restorer| restorer.who.trim_end_matches(',').to_owned());
    let injector = targets[0]
        .injector
        .iter()
        .map(|annotation| format!("the injector that follows {annotation}"));
    let names = cas.iter().map(|ca| shown(&ca.summary())).join(" and ");
    Addition {
        object: object.clone(),
        what: format!("add the CA {names} to {} {}", object.kind, object.name),
        cas: cas.iter().map(|ca| ca.summary().fingerprint).collect(),
        patch: patch.into(),
        undo: context.commands.patch(object, &undo.into()),
        owners: injector.chain(managers).collect(),
    }
}

/// The error is worded to follow "but" in a sentence.
fn restart(
    context: &Context<'_>,
    targets: &[CallTarget],
    place: &Place,
    (expected, is_last): (&Summary, bool),
) -> Result<Restart, &'static str> {
    let snapshot = context.snapshot;
    let service = targets[0].config.service.clone().ok_or("it is not a pod")?;
    let whole = sources::pod_at(snapshot, targets, place).ok_or("its pod was not found")?;
    let pod = &whole.metadata;
    let owner = pod.controller().ok_or("it has no owner, so nothing would replace it")?;
    if !["ReplicaSet", "DaemonSet", "StatefulSet"].contains(&&*owner.kind)
        || owner.api_version != "apps/v1"
    {
        return Err(
            "its owner is not a ReplicaSet, a DaemonSet or a StatefulSet, so no replacement can be tried",
        );
    }
    let creation = Write::pod_creation(&owner.kind, &pod.namespace, &pod.labels).request.envelope;
    let mut writes = start::pod(&owner.kind, &pod.namespace, whole);
    writes.push(Write::endpoints(&pod.namespace));
    let mut hooks = targets
        .iter()
        .filter_map(|target| context.hook(target))
        .filter(|hook| is_last && hook.fails_closed());
    let gate = hooks.find(|hook| {
        writes.iter().any(|write| hook.meets(snapshot, write) && !hook.excludes(&write.request))
    });
    Ok(Restart {
        last_of: gate.map(|hook| hook.object.name.clone()),
        service,
        expected: expected.clone(),
        pod: pod.clone(),
        owner: Subject::new(&owner.kind, &pod.namespace, &owner.name),
        creation,
    })
}

pub fn shown(certificate: &Summary) -> String {
    format!("{certificate} (SHA-256 {:.11}…)", certificate.fingerprint)
}
