//! Commands to paste. Every word from outside is quoted, and none can pass for a flag.

use std::collections::BTreeSet;

use crate::model::Object;
use crate::shell::{program, shell_word};

/// The flags that make a command reach the same cluster, each with a space before it.
#[derive(Clone, Debug, Default)]
pub struct Commands {
    pub flags: String,
    pub helm_flags: String,
}

impl Commands {
    /// `namespace` may be empty. `words` is not quoted here, so it must hold no unquoted outside
    /// text.
    pub fn kubectl(&self, namespace: &str, words: &str) -> String {
        let namespace = match namespace {
            "" => String::new(),
            namespace => format!(" -n {}", shell_word(namespace)),
        };
        format!("kubectl{namespace} {words}{}", self.flags)
    }

    pub fn guard<'a>(&self, verb: &str, objects: impl IntoIterator<Item = &'a Object>) -> String {
        self.with_names(verb, objects.into_iter().map(|object| &*object.name), &self.flags)
    }

    /// `also` holds namespaces.
    pub fn rescue<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
        also: &BTreeSet<String>,
    ) -> String {
        self.with_also("rescue", names, also)
    }

    pub fn undo_rescue(&self, name: &str) -> String {
        self.with_names("rescue --undo", [name], &self.flags)
    }

    pub fn repair(&self, name: &str) -> String {
        self.with_names("repair", [name], &self.flags)
    }

    pub fn rescue_despite_denials(&self, name: &str, also: &BTreeSet<String>) -> String {
        self.rescue_with("--despite-denials", name, also)
    }

    /// `flags` is not quoted here, so it must hold no unquoted outside text.
    pub fn rescue_with(&self, flags: &str, name: &str, also: &BTreeSet<String>) -> String {
        self.with_also(&format!("rescue {flags}"), [name], also)
    }

    fn with_also<'a>(
        &self,
        verb: &str,
        names: impl IntoIterator<Item = &'a str>,
        also: &BTreeSet<String>,
    ) -> String {
        let flag = |namespace: &String| {
            format!(
                " --also{}{}",
                if namespace.starts_with('-') { "=" } else { " " },
                shell_word(namespace)
            )
        };
        self.with_names(verb, names, &(also.iter().map(flag).collect::<String>() + &self.flags))
    }

    fn with_names<'a>(
        &self,
        verb: &str,
        names: impl IntoIterator<Item = &'a str>,
        flags: &str,
    ) -> String {
        let names = BTreeSet::from_iter(names);
        let words = names.iter().map(|name| shell_word(name)).collect::<Vec<_>>().join(" ");
        if names.iter().any(|name| name.starts_with('-')) {
            format!("{} {verb}{flags} -- {words}", program())
        } else {
            format!("{} {verb} {words}{flags}", program())
        }
    }

    /// A JSON patch of a cluster-scoped object.
    pub fn patch(&self, object: &Object, patch: &serde_json::Value) -> String {
        self.patch_by("json", object, patch)
    }

    /// A merge patch, which replaces each list that it names.
    pub fn merge(&self, object: &Object, patch: &serde_json::Value) -> String {
        self.patch_by("merge", object, patch)
    }

    /// A strategic merge patch, which leaves the entries that it does not name.
    pub fn strategic_merge(&self, object: &Object, patch: &serde_json::Value) -> String {
        self.patch_by("strategic", object, patch)
    }

    fn patch_by(&self, patch_type: &str, object: &Object, patch: &serde_json::Value) -> String {
        let name = named(object.kind, &object.name);
        let patch = shell_word(&patch.to_string());
        self.kubectl("", &format!("patch {name} --type {patch_type} -p {patch}"))
    }

    /// The command saves a copy of the object first, and deletes it only if that worked.
    pub fn delete(&self, object: &Object) -> String {
        let name = named(object.kind, &object.name);
        let file = shell_word(&format!(
            "{}.{}.yaml",
            object.kind.to_lowercase(),
            object.name.replace('/', "_")
        ));
        let [save, delete] = [format!("get {name} -o yaml"), format!("delete {name}")]
            .map(|words| self.kubectl("", &words));
        format!("{save} > {file} && {delete}")
    }
}

/// `kind/name`, as one word.
pub fn named(kind: &str, name: &str) -> String {
    shell_word(&format!("{}/{name}", kind.trim_start_matches('-').to_lowercase()))
}
