//! Everything that the apiserver calls, and the dials that would show whether it can. No I/O.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::Object;
use super::facts::{Backend, Facts};
use super::objects::Meta;
use super::selector::Labels;
use crate::k8s::{ClientConfig, Configuration, ServiceRef};
use crate::protect::marks;
use crate::trust::Assessment;

pub struct Callee {
    pub role: Role,
    pub object: Object,
    /// Empty for a CRD or an APIService.
    pub entry: String,
    pub config: ClientConfig,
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

/// One handshake. Entries that share a server and a bundle share their dials.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dial {
    pub place: Place,
    pub server_name: String,
    pub ca_bundle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host(String, u16),
    ClusterIp(SocketAddr),
    /// With its pod's namespace and name.
    Endpoint(SocketAddr, Option<(String, String)>),
}

#[derive(Clone, Debug)]
pub enum Outcome {
    Served(Assessment),
    /// The apiserver's call would fail too.
    Down(String),
    /// It was refused, but the apiserver may go another way.
    Refused(String),
    /// Nothing that happened here says what the apiserver would see.
    Unknown(String),
}

impl Facts {
    pub(super) fn callees(&self) -> Vec<Callee> {
        let mut callees = Vec::new();
        let mut add_entries = |role, configuration: &Configuration| {
            callees.extend(configuration.entries.iter().map(|entry| Callee {
                role,
                object: (&configuration.key).into(),
                entry: entry.name.clone(),
                config: entry.client_config.clone(),
                is_installed: !configuration.uid.is_empty(),
                injector: injector(&configuration.annotations),
            }));
        };
        self.originals().for_each(|original| add_entries(Role::Admission, &original));
        for twin in self.configurations.values() {
            let record = marks::original_key(twin).and_then(|key| self.record(&key));
            if record.is_some_and(|record| record.settings.address.is_some()) {
                add_entries(Role::Guard, twin);
            }
        }
        let whole = |role, kind, meta: &Meta, config| Callee {
            role,
            object: Object { kind, name: meta.name.clone() },
            entry: String::new(),
            config,
            is_installed: !meta.uid.is_empty(),
            injector: injector(&meta.annotations),
        };
        for crd in &self.crds {
            let config = crd.spec.conversion.webhook.client_config.clone();
            callees.push(whole(
                Role::Conversion,
                "CustomResourceDefinition",
                &crd.metadata,
                config,
            ));
        }
        for api in self.api_services.iter().filter(|api| api.spec.service.is_some()) {
            let (service, ca_bundle) = (api.spec.service.clone(), api.spec.ca_bundle.clone());
            let role = Role::Aggregated { verifies: !api.spec.skips_verification };
            let config = ClientConfig { url: None, service, ca_bundle };
            callees.push(whole(role, "APIService", &api.metadata, config));
        }
        callees
    }

    pub(super) fn dials_for(&self, callee: &Callee) -> Vec<Dial> {
        let config = &callee.config;
        // The apiserver's own probe says whether an aggregated API is up; a dial adds only trust.
        let (Ok(destination), false) =
            (config.destination(), callee.role == Role::Aggregated { verifies: false })
        else {
            return Vec::new();
        };
        let places = match &config.service {
            None => vec![Place::Host(destination.host.clone(), destination.port)],
            Some(service) => {
                self.backend(service).map(|backend| backend.places(service)).unwrap_or_default()
            }
        };
        let dial = |place| Dial {
            place,
            server_name: destination.host.clone(),
            ca_bundle: config.ca_bundle.clone(),
        };
        places.into_iter().map(dial).collect()
    }
}

impl Backend {
    /// Each ready endpoint, then the ClusterIP.
    fn places(&self, reference: &ServiceRef) -> Vec<Place> {
        let Some(service) = &self.service else { return Vec::new() };
        if service.is_external() {
            return vec![Place::Host(service.spec.external_name.clone(), reference.port)];
        }
        let cluster_ip = service.spec.cluster_ip.parse::<IpAddr>().ok();
        let cluster_ip = cluster_ip.filter(|_| service.port(reference.port).is_some());
        let cluster_ip = cluster_ip.map(|ip| Place::ClusterIp((ip, reference.port).into()));
        self.ready(reference).into_iter().chain(cluster_ip).collect()
    }

    pub fn ready(&self, reference: &ServiceRef) -> BTreeSet<Place> {
        let mut places = BTreeSet::new();
        let Some((service, port)) = self
            .service
            .as_ref()
            .and_then(|service| Some((service, service.port(reference.port)?)))
        else {
            return places;
        };
        let family = service.spec.cluster_ip.parse::<IpAddr>().ok().map(|ip| ip.is_ipv4());
        for slice in self.slices.iter().flatten() {
            let Some(number) = slice.ports.iter().find(|its| its.name == port.name) else {
                continue;
            };
            for endpoint in slice.endpoints.iter().filter(|e| e.conditions.ready != Some(false)) {
                let ip = endpoint.addresses.first().and_then(|ip| ip.parse::<IpAddr>().ok());
                // A dual-stack Service lists each pod twice.
                let ip = ip.filter(|ip| family.is_none_or(|is_v4| is_v4 == ip.is_ipv4()));
                let target = &endpoint.target_ref;
                let pod = (target.kind == "Pod").then(|| match target.namespace.as_str() {
                    "" => (reference.namespace.clone(), target.name.clone()),
                    namespace => (namespace.to_owned(), target.name.clone()),
                });
                places.extend(ip.map(|ip| Place::Endpoint((ip, number.port).into(), pod)));
            }
        }
        places
    }
}

impl Callee {
    /// Without the path, which for a twin holds its token.
    pub fn target(&self) -> String {
        match (&self.config.service, self.config.destination()) {
            (Some(service), _) => format!("Service {}/{}", service.namespace, service.name),
            (None, Ok(url)) => format!("https://{}", url.authority),
            (None, Err(_)) => "its URL".into(),
        }
    }
}

/// cert-manager's and OpenShift's.
fn injector(annotations: &Labels) -> Option<String> {
    let asks = |key: &str| key.contains("/inject-") && key.contains("ca");
    annotations.iter().find(|(key, _)| asks(key)).map(|(key, value)| format!("{key}={value}"))
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::ClusterIp(address) => write!(f, "ClusterIP {address}"),
            Self::Endpoint(address, Some((_, pod))) => write!(f, "pod {pod} ({address})"),
            Self::Endpoint(address, None) => write!(f, "endpoint {address}"),
        }
    }
}
