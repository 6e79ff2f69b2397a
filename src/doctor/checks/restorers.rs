//! What would put an object back after it is deleted, and how to stop that.

use super::commands::named;
use super::{Context, some};
use crate::doctor::objects::{Meta, Reference, ResourceSet};
use crate::text::{excerpt, shell_word};

#[derive(PartialEq)]
pub struct Restorer {
    pub who: String,
    pub is_certain: bool,
    /// Completes "first".
    pub advice: String,
    pub commands: Vec<String>,
}

pub fn of(context: &Context<'_>, object: &Meta) -> Vec<Restorer> {
    let kubectl =
        |namespace: &str, words: String| vec![context.commands.kubectl(namespace, &words)];
    let mark = |key: &str| {
        object.annotations.get(key).or(object.labels.get(key)).map(|value| excerpt(value, 253))
    };
    let mut found = resource_sets(context, object);
    let mut add = |who: String, advice: &str, commands| {
        found.push(Restorer { who, is_certain: true, advice: advice.into(), commands });
    };
    for owner in &object.owner_references {
        let group = owner.api_version.rsplit_once('/').map(|(group, _)| format!(".{group}"));
        let kind = format!("{}{}", owner.kind.trim_start_matches('-'), group.unwrap_or_default());
        let field = shell_word(&format!("metadata.name={}", owner.name));
        add(
            format!("its owner, {} {},", owner.kind, owner.name),
            "change or delete the owner:",
            kubectl(
                "",
                format!("get {} -A --field-selector {field}", shell_word(&kind.to_lowercase())),
            ),
        );
    }
    if let Some(app) = mark("kapp.k14s.io/app") {
        add(
            format!("kapp (app label {app})"),
            "take it out of the package, or set spec.paused on the PackageInstall or App that deploys it:",
            kubectl("", "get packageinstalls,apps.kappctrl.k14s.io -A".into()),
        );
    }
    let is_helm = mark("app.kubernetes.io/managed-by").is_some_and(|tool| tool == "Helm");
    if let Some(release) = mark("meta.helm.sh/release-name").or(is_helm.then(|| "?".into())) {
        let namespace = mark("meta.helm.sh/release-namespace").unwrap_or("default".into());
        let access = &context.criteria.access;
        let flags = crate::k8s::Access { context: None, ..access.clone() }.flags()
            + &access
                .context
                .iter()
                .map(|c| format!(" --kube-context {}", shell_word(c)))
                .collect::<String>();
        let (who, command) = match release.as_str() {
            "?" => ("Helm".to_owned(), format!("helm list -A{flags}")),
            _ => (
                format!("the Helm release {namespace}/{release}"),
                format!(
                    "helm get values -n {}{flags} -- {}",
                    shell_word(&namespace),
                    shell_word(&release)
                ),
            ),
        };
        let advice = "upgrade to a chart or values without it, or uninstall the release:";
        add(format!("the next upgrade of {who}"), advice, vec![command]);
    }
    let tracked = mark("argocd.argoproj.io/tracking-id");
    let tracked = tracked.map(|id| id.split(':').next().unwrap_or_default().to_owned());
    if let Some(app) = tracked.or(mark("argocd.argoproj.io/instance")) {
        add(
            format!("the Argo CD application {app}"),
            "remove it from that application's source:",
            kubectl("", "get applications.argoproj.io -A".into()),
        );
    }
    for (tool, kind) in [("kustomize", "Kustomization"), ("helm", "HelmRelease")] {
        let group = format!("{tool}.toolkit.fluxcd.io");
        if let Some(name) = mark(&format!("{group}/name")) {
            let namespace = mark(&format!("{group}/namespace")).unwrap_or_default();
            let target = named(&format!("{kind}.{group}"), &name);
            add(
                format!("the Flux {kind} {namespace}/{name}"),
                "remove it from the source, or suspend that:",
                kubectl(
                    &namespace,
                    format!(r#"patch {target} --type merge -p '{{"spec":{{"suspend":true}}}}'"#),
                ),
            );
        }
    }
    if let Some(version) = mark("olm.owner") {
        let namespace = mark("olm.owner.namespace").unwrap_or_default();
        add(
            format!("the operator {version}, through OLM,"),
            "upgrade or uninstall that operator:",
            kubectl(&namespace, format!("get {}", named("clusterserviceversion", &version))),
        );
    }
    if mark("addonmanager.kubernetes.io/mode").is_some() {
        add(
            "the add-on manager".into(),
            "turn that add-on off, where the cluster is managed.",
            Vec::new(),
        );
    }
    // Argo CD's older default, which many charts also set for themselves.
    if let Some(app) = mark("app.kubernetes.io/instance").filter(|_| found.is_empty()) {
        found.push(Restorer {
            who: format!("an Argo CD application or a release named {app}"),
            is_certain: false,
            advice: "remove it from that source.".into(),
            commands: Vec::new(),
        });
    }
    found
}

/// Those whose ConfigMaps name the object. Secrets are not read, so failing that, names must do.
fn resource_sets(context: &Context<'_>, object: &Meta) -> Vec<Restorer> {
    let facts = context.facts;
    let held = |set: &ResourceSet, source: &Reference| {
        let key = (set.metadata.namespace.clone(), source.name.clone());
        facts
            .carried
            .get(&key)
            .filter(|_| source.kind == "ConfigMap")
            .map(|n| n.contains(&object.name))
    };
    let sources = |verdict: Option<bool>| {
        let sets = facts.resource_sets.iter().map(|set| {
            (set, set.spec.resources.iter().filter(|source| held(set, source) == verdict).collect())
        });
        sets.filter(|(_, sources): &(_, Vec<_>)| !sources.is_empty()).collect::<Vec<_>>()
    };
    let restorer = |(set, sources): &(&ResourceSet, Vec<&Reference>), is_certain| {
        let shown =
            some(sources.iter().map(|source| format!("{} {}", source.kind, source.name)), 3);
        let delete = format!("delete {}", named("clusterresourceset", &set.metadata.name));
        Restorer {
            who: format!("the ClusterResourceSet {}", set.metadata.path()),
            is_certain,
            advice: match is_certain {
                true => format!(
                    "take it out of {shown}, or delete the set, which leaves all that it applied:"
                ),
                false => format!(
                    "look for it in {shown}, which doctor did not read. If it is there, take it out, or delete the set, which leaves all that it applied:"
                ),
            },
            commands: vec![context.commands.kubectl(&set.metadata.namespace, &delete)],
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
