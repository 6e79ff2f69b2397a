//! Where a Service's port leads, without cluster DNS and without kube-proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use super::{Mirror, ServiceRef, Trouble};
use crate::route::Target;

/// Watches only the namespaces that webhooks live in.
pub struct Services {
    client: Client,
    changed: Arc<Notify>,
    namespaces: BTreeMap<String, (Mirror<ServiceSpec>, Mirror<Slice>)>,
}

struct Slice {
    service: String,
    /// By the Service's name for each port.
    ports: Vec<(String, u16)>,
    ready: Vec<IpAddr>,
}

impl Services {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, namespaces: BTreeMap::new() }
    }

    pub fn watch_only(&mut self, namespaces: BTreeSet<String>) {
        self.namespaces.retain(|namespace, _| namespaces.contains(namespace));
        for namespace in namespaces {
            self.namespaces.entry(namespace).or_insert_with_key(|namespace| {
                let (services, slices) = (
                    Api::namespaced(self.client.clone(), namespace),
                    Api::namespaced(self.client.clone(), namespace),
                );
                (
                    Mirror::start(services, None, self.changed.clone(), |service: Service| {
                        service.spec
                    }),
                    Mirror::start(slices, None, self.changed.clone(), Slice::read),
                )
            });
        }
    }

    /// `Ok(None)` until the first list has come.
    pub fn resolve(&self, service: &ServiceRef) -> Result<Option<Target>, Trouble> {
        let Some((services, slices)) = self.namespaces.get(&service.namespace) else {
            return Ok(None);
        };
        let (services, slices) = (services.view(), slices.view());
        if !services.is_synced || !slices.is_synced {
            return services.trouble.clone().or(slices.trouble.clone()).map_or(Ok(None), Err);
        }
        let own_slices = slices.objects.values().filter(|slice| slice.service == service.name);
        Ok(Some(target(
            service,
            services.objects.get(&service.name).map(|spec| &**spec),
            own_slices.map(|slice| &**slice),
        )))
    }
}

fn target<'a>(
    service: &ServiceRef,
    spec: Option<&ServiceSpec>,
    slices: impl Iterator<Item = &'a Slice>,
) -> Target {
    let shown = format!("its Service {}/{}", service.namespace, service.name);
    let Some(spec) = spec else { return Target::Nowhere(format!("{shown} does not exist")) };
    if let Some(host) =
        spec.external_name.as_ref().filter(|_| spec.type_.as_deref() == Some("ExternalName"))
    {
        return Target::Host(host.clone(), service.port);
    }
    let mut tcp_ports = spec
        .ports
        .iter()
        .flatten()
        .filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
    let Some(port) = tcp_ports.find(|port| port.port == i32::from(service.port)) else {
        return Target::Nowhere(format!("{shown} has no port {}", service.port));
    };
    let port_name = port.name.as_deref().unwrap_or_default();
    let mut endpoints = BTreeSet::new();
    for slice in slices {
        for (_, number) in slice.ports.iter().filter(|(name, _)| name == port_name) {
            endpoints.extend(slice.ready.iter().map(|ip| SocketAddr::new(*ip, *number)));
        }
    }
    let cluster_ip = spec.cluster_ip.as_deref().and_then(|ip| ip.parse().ok());
    Target::Service {
        cluster_ip: cluster_ip.map(|ip| SocketAddr::new(ip, service.port)),
        endpoints: endpoints.into_iter().collect(),
    }
}

impl Slice {
    fn read(slice: EndpointSlice) -> Option<Self> {
        let service = slice.labels().get("kubernetes.io/service-name")?.clone();
        let ports = slice.ports.into_iter().flatten().filter_map(|port| {
            Some((port.name.unwrap_or_default(), u16::try_from(port.port?).ok()?))
        });
        let ready = slice
            .endpoints
            .into_iter()
            .filter(|endpoint| endpoint.conditions.as_ref().and_then(|c| c.ready) != Some(false));
        Some(Self {
            service,
            ports: ports.collect(),
            ready: ready.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect(),
        })
    }
}
