//! Everything that the apiserver calls: webhook entries, conversion webhooks and aggregated APIs.

use serde_json::{Value, json};

use super::Entry;
use super::objects::{Meta, Object};
use super::selector::Labels;
use super::stage::Path;
use super::twin_entry::original_name;
use super::twin_state::TwinState;
use super::{ClientConfig, Configuration, Dial, Key, Place, Snapshot, Target, kind};

pub struct CallTarget {
    pub role: Role,
    pub object: Object,
    /// Empty for a CRD or an APIService.
    pub entry: String,
    pub config: ClientConfig,
    /// Where its object holds `config`, as a JSON pointer.
    pub pointer: String,
    /// It came from a cluster, so whatever fills in its `caBundle` has had the chance.
    pub is_installed: bool,
    /// The annotation that asks for a `caBundle`.
    pub injector: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Admission,
    /// The guard, as a twin names it.
    Guard,
    Conversion,
    Aggregated {
        verifies: bool,
    },
}

impl Snapshot {
    pub fn call_targets(&self) -> Vec<CallTarget> {
        let entries = |role, configuration: &Configuration| {
            let target = |(at, entry): (usize, &Entry)| CallTarget {
                pointer: format!("/webhooks/{at}/clientConfig"),
                role,
                object: (&configuration.key).into(),
                entry: entry.name.clone(),
                config: entry.client_config.clone(),
                is_installed: !configuration.uid.is_empty(),
                injector: injector(&configuration.annotations),
            };
            Vec::from_iter(configuration.entries.iter().enumerate().map(target))
        };
        let mut targets = Vec::from_iter(
            self.originals().flat_map(|original| entries(Role::Admission, &original)),
        );
        for twin in self.configurations.values() {
            let Ok(twin_state) = TwinState::read(twin) else { continue };
            // A direct entry calls what its original does.
            let calls_guard =
                |target: &CallTarget| twin_state.path(original_name(&target.entry)) == Path::Guard;
            targets.extend(entries(Role::Guard, twin).into_iter().filter(calls_guard));
        }
        let whole = |role: Role, kind, meta: &Meta, config| CallTarget {
            role,
            object: Object { kind, name: meta.name.clone() },
            entry: String::new(),
            pointer: if role == Role::Conversion {
                "/spec/conversion/webhook/clientConfig"
            } else {
                "/spec"
            }
            .into(),
            config,
            is_installed: !meta.uid.is_empty(),
            injector: injector(&meta.annotations),
        };
        for crd in &self.crds {
            let config = crd.spec.conversion.webhook.client_config.clone();
            targets.push(whole(
                Role::Conversion,
                "CustomResourceDefinition",
                &crd.metadata,
                config,
            ));
        }
        for api in self.api_services.iter().filter(|api| api.spec.service.is_some()) {
            let service = api.spec.service.clone();
            let ca_bundle = api.spec.ca_bundle.clone();
            let role = Role::Aggregated { verifies: !api.spec.skips_verification };
            let config = ClientConfig { service, ca_bundle, ..ClientConfig::default() };
            targets.push(whole(role, "APIService", &api.metadata, config));
        }
        targets
    }

    pub fn dials_for(&self, target: &CallTarget) -> Vec<Dial> {
        let config = &target.config;
        // The apiserver's own probe says whether an aggregated API is up; a dial adds only trust.
        let (Ok(destination), false) =
            (config.destination(), target.role == Role::Aggregated { verifies: false })
        else {
            return Vec::new();
        };
        let resolved = match &config.service {
            None => Some(Target::Host(destination.host.clone(), destination.port)),
            Some(service) => self.backend(service).map(|backend| backend.resolve(service)),
        };
        let places = match resolved {
            Some(Target::Host(host, port)) => vec![Place::Host(host, port)],
            Some(Target::Service { cluster_ip, endpoints }) => {
                let endpoints = endpoints.into_iter().map(Place::Endpoint);
                endpoints.chain(cluster_ip.map(Place::ClusterIp)).collect()
            }
            Some(Target::Nowhere(_)) | None => Vec::new(),
        };
        let dial = |place| Dial {
            place,
            server_name: destination.host.clone(),
            ca_bundle: config.ca_bundle.clone(),
        };
        places.into_iter().map(dial).collect()
    }
}

impl From<&Key> for Object {
    fn from(key: &Key) -> Self {
        Self { kind: kind(key.phase), name: key.name.clone() }
    }
}

impl CallTarget {
    /// A JSON patch of one field of its `config`, which fails if the entries have moved. `None` removes it.
    pub fn patch(&self, field: &str, value: Option<&str>) -> Vec<Value> {
        let entry =
            if self.entry.is_empty() { None } else { self.pointer.strip_suffix("/clientConfig") };
        let test = entry.map(
            |entry| json!({"op": "test", "path": format!("{entry}/name"), "value": self.entry}),
        );
        let path = format!("{}/{field}", self.pointer);
        let change = value.map_or(
            json!({"op": "remove", "path": path}),
            |value| json!({"op": "add", "path": path, "value": value}),
        );
        test.into_iter().chain([change]).collect()
    }

    /// The address to show. It leaves out the path, because a twin's path holds its secret token.
    pub fn address(&self) -> String {
        match (&self.config.service, self.config.destination()) {
            (Some(service), _) => format!("Service {}/{}", service.namespace, service.name),
            (None, Ok(url)) => format!("https://{}", url.authority),
            (None, Err(_)) => "its URL".into(),
        }
    }
}

/// The annotation that asks cert-manager or OpenShift to fill in a `caBundle`.
fn injector(annotations: &Labels) -> Option<String> {
    let asks = |key: &str| key.contains("/inject-") && key.contains("ca");
    annotations.iter().find(|(key, _)| asks(key)).map(|(key, value)| format!("{key}={value}"))
}
