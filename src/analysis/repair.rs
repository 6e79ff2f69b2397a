//! `repair`: from what is served, what the Secret holds and what each `caBundle` trusts, to a change.
//!
//! Only the Secret is believed. Anything could answer at an endpoint's address.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::{Value, json};

use super::drill::Subject;
use super::start::{self, Write};
use super::{Context, Criteria, restorers};
use crate::admission::Envelope;
use crate::model::objects::{Meta, Pod};
use crate::model::{
    CallTarget, ClientConfig, DialResult, Endpoint, Object, Place, Role, ServiceRef, Snapshot,
};
use crate::text::first_few;
use crate::trust::{Bundle, Certificate, Purpose, Summary, assess};

/// By namespace and name, the certificates under each key of a Secret. It holds no private key.
pub type Secrets = BTreeMap<(String, String), Vec<Bundle>>;

#[derive(Default)]
pub struct Plan {
    /// What was compared.
    pub seen: Vec<String>,
    pub additions: Vec<Addition>,
    pub restarts: Vec<Restart>,
    /// What is wrong and has no safe repair.
    pub obstacles: Vec<String>,
    pub saw_certificate: bool,
}

/// A CA for one object's bundles.
pub struct Addition {
    pub object: Object,
    pub what: String,
    pub patch: Value,
    pub undo: String,
    /// Who would take it out again.
    pub owners: Vec<String>,
}

pub struct Restart {
    pub service: ServiceRef,
    pub pod: Meta,
    pub owner: Subject,
    /// By which its owner would replace it.
    pub creation: Envelope,
    /// It is the last to answer for this configuration, which its replacement would have to pass.
    pub last_of: Option<String>,
}

/// A certificate for the Service's name, from a Secret that its pods mount.
struct Held<'a> {
    secret: &'a str,
    leaf: Summary,
    chain: Vec<Vec<u8>>,
    /// One from the same Secret by which the apiserver would trust it.
    ca: Option<&'a Certificate>,
}

/// The Services that the objects of this name call, each with everything that calls it.
pub fn callers(snapshot: &Snapshot, name: &str) -> Vec<Vec<CallTarget>> {
    let mut all = snapshot.call_targets();
    all.retain(|it| !matches!(it.role, Role::Guard | Role::Aggregated { verifies: false }));
    let server = |it: &CallTarget| it.config.destination().ok().map(|it| it.host);
    let own =
        BTreeSet::from_iter(all.iter().filter(|it| it.object.name == name).filter_map(server));
    // A URL's host may front unrelated webhooks.
    all.retain(|it| {
        server(it).is_some_and(|it| own.contains(&it))
            && (it.config.service.is_some() || it.object.name == name)
    });
    let by_server = all.into_iter().into_group_map_by(server).into_iter();
    by_server.sorted_by(|a, b| a.0.cmp(&b.0)).map(|(_, targets)| targets).collect()
}

/// The namespace and name of each Secret that the pods behind these mount.
pub fn mounted(snapshot: &Snapshot, targets: &[CallTarget]) -> BTreeSet<(String, String)> {
    let of = |pod: &Pod| {
        let volumes = pod.spec.volumes.iter();
        let secrets = volumes
            .flat_map(|it| it.projected.sources.iter().map(|it| &it.secret).chain([&it.secret]));
        Vec::from_iter(
            secrets
                .filter(|it| !it.name.is_empty())
                .map(|it| (pod.metadata.namespace.clone(), it.name.clone())),
        )
    };
    pods(snapshot, targets).flat_map(of).collect()
}

fn pods<'a>(
    snapshot: &'a Snapshot,
    targets: &[CallTarget],
) -> impl Iterator<Item = &'a Pod> + use<'a> {
    let backend = targets.first().and_then(|it| snapshot.backend(it.config.service.as_ref()?));
    backend.into_iter().flat_map(|it| &it.pods).flatten()
}

pub fn plan(snapshot: &Snapshot, criteria: &Criteria, name: &str, secrets: &Secrets) -> Plan {
    let context = Context::new(snapshot, criteria);
    let mut plan = Plan::default();
    for targets in callers(snapshot, name) {
        plan.server(&context, &targets, secrets);
    }
    plan
}

/// Each place that showed a certificate, with that and with why some bundle does not trust it.
pub fn served(
    snapshot: &Snapshot,
    targets: &[CallTarget],
) -> BTreeMap<Place, (Summary, Option<String>)> {
    let mut all = BTreeMap::new();
    for dial in targets.iter().flat_map(|target| snapshot.dials_for(target)) {
        if let (Some(DialResult::Served(seen)), false) =
            (snapshot.dials.get(&dial), matches!(dial.place, Place::ClusterIp(_)))
            && let Some(leaf) = seen.chain.first()
        {
            let (_, problem) = all.entry(dial.place).or_insert((leaf.clone(), None));
            *problem = problem.take().or(seen.problem.as_ref().map(|it| it.cause()));
        }
    }
    all
}

impl Plan {
    fn server(&mut self, context: &Context<'_>, targets: &[CallTarget], secrets: &Secrets) {
        let (snapshot, address) = (context.snapshot, targets[0].address());
        let served = served(snapshot, targets);
        self.saw_certificate |= !served.is_empty();
        for (place, (leaf, problem)) in &served {
            let verdict = problem
                .as_ref()
                .map_or("every caBundle trusts it".into(), |why| format!("NOT trusted: {why}"));
            self.seen.push(format!("{place} serves {}; {verdict}", shown(leaf)));
        }
        let mut untrusted = served.iter().filter(|(_, (_, problem))| problem.is_some()).peekable();
        let held = match held(snapshot, targets, secrets, &served) {
            Ok(held) => held,
            Err(why) if untrusted.peek().is_some() => {
                return self.obstacles.push(format!(
                    "{address}: {why}, and a certificate is never trusted because it was served"
                ));
            }
            Err(why) => return self.seen.push(format!("{address}: {why}")),
        };
        self.seen.push(format!("the Secret {} holds {}", held.secret, shown(&held.leaf)));

        let problem = |target: &CallTarget| {
            let name = target.config.destination().unwrap_or_default().host;
            let bundle = target.config.bundle().unwrap_or_default();
            assess(&held.chain, &bundle, Purpose::Server { name: &name }, snapshot.now).problem
        };
        let lacking = Vec::from_iter(targets.iter().filter(|it| problem(it).is_some()));
        match (held.ca, lacking.first().and_then(|it| problem(it))) {
            (_, None) => {}
            (Some(ca), _) => self.additions.extend(
                lacking.chunk_by(|a, b| a.object == b.object).map(|it| addition(context, it, ca)),
            ),
            (None, Some(why)) => {
                let secret = held.secret;
                return self.obstacles.push(format!("no CA in the Secret {secret} makes its certificate good for {address}; have its issuer renew it. Now, {}", why.cause()));
            }
        }
        for (place, _) in
            untrusted.filter(|(_, (leaf, _))| leaf.fingerprint != held.leaf.fingerprint)
        {
            match restart(context, targets, place, served.len() == 1) {
                Ok(restart) => self.restarts.push(restart),
                Err(why) => self.obstacles.push(format!(
                    "{place} serves a stale certificate, but {why}; restart that server yourself"
                )),
            }
        }
    }
}

/// The error says why there is none to go by.
fn held<'a>(
    snapshot: &Snapshot,
    targets: &[CallTarget],
    secrets: &'a Secrets,
    served: &BTreeMap<Place, (Summary, Option<String>)>,
) -> Result<Held<'a>, String> {
    let name = targets[0].config.destination().unwrap_or_default().host;
    let mounted = mounted(snapshot, targets);
    let mut all = Vec::new();
    for ((_, secret), files) in secrets.iter().filter(|(key, _)| mounted.contains(*key)) {
        for file in files.iter().map(Bundle::certificates) {
            let Some(leaf) = file.first().filter(|leaf| leaf.covers(&name)) else { continue };
            let chain = Vec::from_iter(file.iter().map(|it| it.der.clone()));
            let trusts = |ca: &&Certificate| {
                assess(
                    &chain,
                    &Bundle::new([(*ca).clone()]),
                    Purpose::Server { name: &name },
                    snapshot.now,
                )
                .problem
                .is_none()
            };
            // Trusting the leaf itself would hold only until it is renewed.
            let issuers = files
                .iter()
                .flat_map(Bundle::certificates)
                .filter(|it| *it != leaf || it.is_self_issued());
            let ca = issuers.filter(trusts).max_by_key(|it| it.is_self_issued());
            all.push(Held { secret, leaf: leaf.summary(), chain, ca });
        }
    }
    let is_served = |it: &Held<'_>| served.values().any(|(leaf, _)| *leaf == it.leaf);
    let mut all = Vec::from_iter(all.into_iter().unique_by(|it| it.leaf.fingerprint.clone()));
    if all.len() > 1 && all.iter().filter(|it| is_served(it)).count() == 1 {
        all.retain(is_served);
    }
    match all.len() {
        2.. => Err(format!(
            "its pods mount several certificates for {name}, in {}",
            first_few(all.iter().map(|it| it.secret).unique(), 4)
        )),
        _ => all
            .pop()
            .ok_or(format!("no pod behind it mounts a Secret with a certificate for {name}")),
    }
}

/// `targets` are of one object.
fn addition(context: &Context<'_>, targets: &[&CallTarget], ca: &Certificate) -> Addition {
    let (snapshot, object) = (context.snapshot, &targets[0].object);
    let live = snapshot.configurations.values().find(|it| Object::from(&it.key) == *object);
    let (mut patch, mut undo) = (Vec::new(), Vec::new());
    for target in targets {
        // Under `inline` the stored bundle is the guard's, which passes on what is added to it.
        let entry = live.and_then(|live| live.entries.iter().find(|it| it.name == target.entry));
        let ClientConfig { ca_bundle: old, .. } =
            entry.map_or(&target.config, |it| &it.client_config);
        let mut pem =
            BASE64_STANDARD.decode(old.as_deref().unwrap_or_default()).unwrap_or_default();
        pem.extend(pem.last().is_some_and(|it| *it != b'\n').then_some(b'\n'));
        pem.extend(ca.pem().bytes());
        patch.extend(old.as_ref().map(
            |it| json!({"op": "test", "path": format!("{}/caBundle", target.pointer), "value": it}),
        ));
        patch.extend(target.patch("caBundle", Some(&BASE64_STANDARD.encode(pem))));
        undo.extend(target.patch("caBundle", old.as_deref()));
    }
    let crds =
        snapshot.crds.iter().map(|it| &it.metadata).filter(|_| targets[0].role == Role::Conversion);
    let whole = crds
        .chain(snapshot.api_services.iter().map(|it| &it.metadata))
        .find(|it| it.name == object.name);
    let metadata = snapshot.metadata.get(object).or(whole);
    let managers = metadata
        .into_iter()
        .flat_map(|it| restorers::marked(context, it))
        .map(|it| it.who.trim_end_matches(',').to_owned());
    let injector = targets[0].injector.iter().map(|it| format!("the injector that follows {it}"));
    Addition {
        object: object.clone(),
        what: format!("add the CA {} to {} {}", shown(&ca.summary()), object.kind, object.name),
        patch: patch.into(),
        undo: context.commands.patch(object, &undo.into()),
        owners: injector.chain(managers).collect(),
    }
}

/// The error completes "but".
fn restart(
    context: &Context<'_>,
    targets: &[CallTarget],
    place: &Place,
    is_last: bool,
) -> Result<Restart, &'static str> {
    let snapshot = context.snapshot;
    let (Place::Endpoint(Endpoint { pod: Some((_, name)), .. }), Some(service)) =
        (place, targets[0].config.service.clone())
    else {
        return Err("it is not a pod");
    };
    let whole = pods(snapshot, targets)
        .find(|it| it.metadata.name == *name)
        .ok_or("its pod was not found")?;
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
    let mut hooks =
        targets.iter().filter_map(|it| context.hook(it)).filter(|it| is_last && it.fails_closed());
    let gate = hooks.find(|hook| {
        writes.iter().any(|it| hook.meets(snapshot, it) && !hook.excludes(&it.request))
    });
    Ok(Restart {
        last_of: gate.map(|it| it.object.name.clone()),
        service,
        pod: pod.clone(),
        owner: Subject::new(&owner.kind, &pod.namespace, &owner.name),
        creation,
    })
}

fn shown(certificate: &Summary) -> String {
    format!("{certificate} (SHA-256 {:.11}…)", certificate.fingerprint)
}
