//! What would put an object back after it is deleted, and how to stop that.

use super::Context;
use super::commands::named;
use crate::model::objects::{Meta, Reference, ResourceSet};
use crate::shell::shell_word;
use crate::text::{excerpt, first_few};

#[derive(PartialEq)]
pub struct Restorer {
    pub who: String,
    pub is_certain: bool,
    /// Worded to follow "first" in a sentence.
    pub advice: String,
    pub command: Option<String>,
}

pub fn of(context: &Context<'_>, object: &Meta) -> Vec<Restorer> {
    let mut found = resource_sets(context, object);
    let is_alone = found.is_empty();
    found.extend(
        marked(context, object).into_iter().filter(|restorer| restorer.is_certain || is_alone),
    );
    found
}

/// The restorers that the object's own owners, labels and annotations point to.
pub fn marked(context: &Context<'_>, object: &Meta) -> Vec<Restorer> {
    let kubectl = |namespace: &str, words: &str| Some(context.commands.kubectl(namespace, words));
    let mark = |key: &str| {
        object.annotations.get(key).or(object.labels.get(key)).map(|value| excerpt(value, 253))
    };
    let mut found = Vec::new();
    let mut add = |who: String, advice: &str, command| {
        found.push(Restorer { who, is_certain: true, advice: advice.into(), command });
    };
    for Reference { api_version, kind, name, .. } in &object.owner_references {
        let group = api_version.rsplit_once('/').map(|(group, _)| format!(".{group}"));
        let resource = kind.trim_start_matches('-').to_owned() + &group.unwrap_or_default();
        let [resource, field] = [resource.to_lowercase(), format!("metadata.name={name}")]
            .map(|word| shell_word(&word));
        let command = kubectl("", &format!("get {resource} -A --field-selector {field}"));
        add(format!("its owner, {kind} {name},"), "change or delete the owner:", command);
    }
    if let Some(app) = mark("kapp.k14s.io/app") {
        let advice = "take it out of the package, or set spec.paused on the PackageInstall or App that deploys it:";
        let command = kubectl("", "get packageinstalls,apps.kappctrl.k14s.io -A");
        add(format!("kapp (app label {app})"), advice, command);
    }
    let advice = "upgrade to a chart or values without it, or uninstall the release:";
    let flags = &context.commands.helm_flags;
    if let Some(release) = mark("meta.helm.sh/release-name") {
        let namespace = mark("meta.helm.sh/release-namespace").unwrap_or("default".into());
        let who = format!("the next upgrade of the Helm release {namespace}/{release}");
        let [namespace, release] = [namespace, release].map(|word| shell_word(&word));
        add(who, advice, Some(format!("helm get values -n {namespace}{flags} -- {release}")));
    } else if mark("app.kubernetes.io/managed-by").is_some_and(|tool| tool == "Helm") {
        add("the next upgrade of Helm".into(), advice, Some(format!("helm list -A{flags}")));
    }
    let tracked = mark("argocd.argoproj.io/tracking-id");
    let tracked = tracked.map(|id| id.split(':').next().unwrap_or_default().to_owned());
    if let Some(app) = tracked.or(mark("argocd.argoproj.io/instance")) {
        let who = format!("the Argo CD application {app}");
        let command = "get applications.argoproj.io -A";
        add(who, "remove it from that application's source:", kubectl("", command));
    }
    for (tool, kind) in [("kustomize", "Kustomization"), ("helm", "HelmRelease")] {
        let group = format!("{tool}.toolkit.fluxcd.io");
        let Some(name) = mark(&format!("{group}/name")) else { continue };
        let namespace = mark(&format!("{group}/namespace")).unwrap_or_default();
        let target = named(&format!("{kind}.{group}"), &name);
        let suspend = format!(r#"patch {target} --type merge -p '{{"spec":{{"suspend":true}}}}'"#);
        let who = format!("the Flux {kind} {namespace}/{name}");
        add(who, "remove it from the source, or suspend that:", kubectl(&namespace, &suspend));
    }
    if let Some(version) = mark("olm.owner") {
        let namespace = mark("olm.owner.namespace").unwrap_or_default();
        let command =
            kubectl(&namespace, &format!("get {}", named("clusterserviceversion", &version)));
        let who = format!("the operator {version}, through OLM,");
        add(who, "upgrade or uninstall that operator:", command);
    }
    if mark("addonmanager.kubernetes.io/mode").is_some() {
        let advice = "turn that add-on off, where the cluster is managed.";
        add("the add-on manager".into(), advice, None);
    }
    // Argo CD's older default, which many charts also set for themselves.
    if found.is_empty()
        && let Some(app) = mark("app.kubernetes.io/instance")
    {
        found.push(Restorer {
            who: format!("an Argo CD application or a release named {app}"),
            is_certain: false,
            advice: "remove it from that source.".into(),
            command: None,
        });
    }
    found
}

/// The sets whose ConfigMaps name the object. Secrets are not read, so a set that uses one is
/// suspected by its name.
fn resource_sets(context: &Context<'_>, object: &Meta) -> Vec<Restorer> {
    let snapshot = context.snapshot;
    let held = |set: &ResourceSet, source: &Reference| {
        if source.kind != "ConfigMap" {
            return None;
        }
        let key = (set.metadata.namespace.clone(), source.name.clone());
        let names = snapshot.carried.get(&key)?;
        Some(names.contains(&object.name))
    };
    let sources = |verdict: Option<bool>| {
        let sets = snapshot.resource_sets.iter().map(|set| {
            (set, set.spec.resources.iter().filter(|source| held(set, source) == verdict).collect())
        });
        sets.filter(|(_, sources): &(_, Vec<_>)| !sources.is_empty()).collect::<Vec<_>>()
    };
    let restorer = |(set, sources): &(&ResourceSet, Vec<&Reference>), is_certain| {
        let shown =
            first_few(sources.iter().map(|source| format!("{} {}", source.kind, source.name)), 3);
        let delete = format!("delete {}", named("clusterresourceset", &set.metadata.name));
        Restorer {
            who: format!("the ClusterResourceSet {}", set.metadata.path()),
            is_certain,
            advice: if is_certain {
                format!(
                    "take it out of {shown}, or delete the set, which leaves all that it applied:"
                )
            } else {
                format!(
                    "look for it in {shown}, which doctor did not read. If it is there, take it out, or delete the set, which leaves all that it applied:"
                )
            },
            command: Some(context.commands.kubectl(&set.metadata.namespace, &delete)),
        }
    };
    let certain = sources(Some(true));
    if !certain.is_empty() {
        return certain.iter().map(|found| restorer(found, true)).collect();
    }
    let words: Vec<_> = object.name.split('.').skip(1).filter(|word| word.len() > 3).collect();
    let is_alike = |name: &str| name.split(['-', '.']).any(|word| words.contains(&word));
    let mut unread = sources(None);
    let is_suspect = |(set, sources): &(&ResourceSet, Vec<&Reference>)| {
        is_alike(&set.metadata.name) || sources.iter().any(|source| is_alike(&source.name))
    };
    if unread.iter().any(is_suspect) {
        unread.retain(is_suspect);
    }
    unread.iter().take(5).map(|found| restorer(found, false)).collect()
}
