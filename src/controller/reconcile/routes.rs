//! Routes from live configurations: each entry's `clientConfig` says where its webhook is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::selection::Choices;
use super::{Inputs, TwinStates};
use crate::controller::status::{ApiserverView, View};
use crate::k8s::ServiceName;
use crate::model::annotations::{self, PathKind};
use crate::model::timeouts;
use crate::model::twin_state::{Mode, TwinState};
use crate::model::{
    ClientConfig, Configuration, Configurations, Entry, Key, Mount, Probe, Route, ServiceRef,
    SideEffects, Target, Webhook,
};
use crate::plan::{State, Status, TwinSpec};
use crate::policy::Rules;
use crate::policy::waits::Waits;
use crate::route_name::RouteName;

/// The routes that twins lead to, and since when a twin has been gone. An apiserver that lags still calls them.
#[derive(Default)]
pub struct LingeringRoutes(BTreeMap<Key, (Vec<Route>, Option<Instant>)>);

pub struct Sources<'a> {
    pub originals: &'a Configurations,
    pub choices: &'a Choices,
    pub twin_states: &'a TwinStates,
    pub specs: &'a BTreeMap<Key, TwinSpec>,
    pub seed: &'a str,
}

const LINGER: Duration = Duration::from_secs(10);
/// A probe costs about a millisecond. Past this many servers, discovery probes each half as often.
const MANY_SERVERS: usize = 16;
/// The probe interval for webhooks that are only observed, of which there may be hundreds.
const SLOW_PROBES: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Routing {
    pub routes: Vec<Route>,
    pub services: BTreeSet<ServiceName>,
    /// Protecting a webhook that the guard cannot find would bypass it while it is healthy.
    pub holds: BTreeMap<Key, Status>,
    /// The health of aggregated APIs, which the apiserver probes itself.
    pub views: Vec<ApiserverView>,
    /// Some route is served only for a twin that has gone.
    pub is_lingering: bool,
}

pub fn build(
    inputs: &Inputs<'_>,
    sources: &Sources<'_>,
    lingering: &mut LingeringRoutes,
) -> Routing {
    let Sources { originals, choices, twin_states, specs, seed } = *sources;
    let mut routing = Routing::default();
    let entries =
        specs.keys().filter_map(|key| originals.get(key)).flat_map(|original| &original.entries);
    let servers = entries.filter_map(Entry::server).unique();
    let usual = Probe::default().interval * if servers.count() > MANY_SERVERS { 2 } else { 1 };
    lingering.0.retain(|key, (_, gone_at)| {
        originals.contains_key(key)
            && (twin_states.contains_key(key)
                || inputs.now < *gone_at.get_or_insert(inputs.now) + LINGER)
    });
    let is_lingering = lingering.0.keys().any(|key| !twin_states.contains_key(key));
    routing.is_lingering = is_lingering;
    for live in originals
        .values()
        .filter(|live| choices.contains_key(&live.key) || twin_states.contains_key(&live.key))
    {
        let key = &live.key;
        let twin_state = twin_states.get(&live.key);
        for service in live.entries.iter().flat_map(|entry| &entry.client_config.service) {
            routing.services.insert(service.key());
            let hold = match inputs.services.resolve(service) {
                Some(Ok(_)) => continue,
                Some(Err(error)) => {
                    State::Refused.because(format!("its Service cannot be looked up: {error}"))
                }
                None => State::Pending.because("its Service is being looked up"),
            };
            routing.holds.insert(live.key.clone(), hold);
        }
        if twin_state.is_some() || !routing.holds.contains_key(key) {
            // Serve the twin's paths already, because another replica may create the twin before
            // this one sees it.
            let expected =
                specs.get(key).map(|spec| spec.twin_state(annotations::token(seed, key)));
            let is_slow = choices.get(key).is_some_and(|choice| choice.mode == Mode::Observe);
            let interval = if is_slow { SLOW_PROBES } else { usual };
            let own = routes(inputs, live, twin_state.or(expected.as_ref()), interval);
            lingering.0.extend(twin_state.map(|_| (key.clone(), (own.clone(), None))));
            routing.routes.extend(own);
        }
    }
    if is_lingering {
        for old in lingering.0.values().flat_map(|(routes, _)| routes) {
            match routing.routes.iter_mut().find(|route| route.name == old.name) {
                None => routing.routes.push(old.clone()),
                Some(route)
                    if route.mounts.first().map(|mount| &mount.prefix)
                        != old.mounts.first().map(|mount| &mount.prefix) =>
                {
                    route.mounts.extend(old.mounts.clone())
                }
                Some(_) => {}
            }
        }
    }
    routing.observe_other_servers(inputs);
    routing
}

impl Routing {
    /// Adds conversion webhooks and aggregated APIs. The guard cannot answer for them, so it only
    /// probes them.
    fn observe_other_servers(&mut self, inputs: &Inputs<'_>) {
        let is_chosen = |name: &str| inputs.config.cluster.discovers(name).is_some();
        let mut servers = Vec::new();
        for crd in inputs.watched.crds.iter().filter(|crd| is_chosen(&crd.metadata.name)) {
            servers.push((
                RouteName::of_conversion(&crd.metadata.name),
                crd.spec.conversion.webhook.client_config.clone(),
            ));
        }
        for api in inputs
            .watched
            .api_services
            .iter()
            .filter(|api| api.spec.service.is_some() && is_chosen(&api.metadata.name))
        {
            let route = RouteName::of_api_service(&api.metadata.name);
            let cause = api.outage().map(|outage| {
                crate::text::excerpt(
                    &format!("it is not available: {}: {}", outage.reason, outage.message),
                    300,
                )
            });
            let state = match cause {
                Some(_) => View::Unreachable,
                None if api.status.conditions.is_empty() => View::Unknown,
                None => View::Reaches,
            };
            self.views.push(ApiserverView { route: route.clone(), state, cause });
            let service = api.spec.service.clone();
            let ca_bundle = api.spec.ca_bundle.clone();
            // Where nothing is verified, a probe would add nothing to the apiserver's own.
            servers.extend((!api.spec.skips_verification).then_some((
                route,
                ClientConfig { service, ca_bundle, ..ClientConfig::default() },
            )));
        }
        for (name, config) in servers {
            self.services.extend(config.service.iter().map(ServiceRef::key));
            if config.service.iter().all(|service| inputs.services.resolve(service).is_some()) {
                self.routes.push(probed(inputs, name, &config));
            }
        }
    }
}

/// Without a `twin_state` the webhook is only probed.
fn routes(
    inputs: &Inputs<'_>,
    original: &Configuration,
    twin_state: Option<&TwinState>,
    discovered_interval: Duration,
) -> Vec<Route> {
    let key = &original.key;
    let protect = inputs.config.cluster.listed(&original.key.name);
    let configured = protect.and_then(|protect| Some(protect.max_wait?.0));
    let max_wait = twin_state.map_or(configured, |twin_state| twin_state.settings.max_wait());
    let twin = inputs.configurations.get(&annotations::twin_key(key)).map(Arc::as_ref);
    let route = |entry: &Entry| {
        let mut route = probed(inputs, key.route_name(&entry.name), &entry.client_config);
        route.webhook.identity =
            protect.and_then(|protect| inputs.config.identities.get(&protect.name)).cloned();
        let probe = match protect {
            Some(protect) => (&protect.probe).into(),
            None => Probe { interval: discovered_interval, ..Probe::default() },
        };
        Route {
            mounts: twin_state.map(|twin_state| mounts(entry, twin_state)).unwrap_or_default(),
            phase: Some(key.phase),
            waits: Waits {
                max_wait,
                entry_timeout: Some(Duration::from_secs(entry.timeout().into())),
                twin: twin_state.map(|twin_state| timeouts::twin_waits(entry, twin, twin_state)),
            },
            side_effects: entry.side_effects(),
            probe: Probe { checks_auth: twin_state.is_some(), ..probe },
            ..route
        }
    };
    original.entries.iter().map(route).collect()
}

fn probed(inputs: &Inputs<'_>, name: RouteName, config: &ClientConfig) -> Route {
    let destination = config.destination();
    let target = match (&config.service, &destination) {
        (Some(service), _) if let Some(Ok(target)) = inputs.services.resolve(service) => target,
        (Some(_), _) => Target::Nowhere("its Service cannot be looked up".into()),
        (None, Ok(url)) => Target::Host(url.host.clone(), url.port),
        (None, Err(why)) => Target::Nowhere(why.clone()),
    };
    let destination = destination.unwrap_or_default();
    Route {
        name,
        mounts: Vec::new(),
        webhook: Webhook {
            target,
            // As the apiserver does, so that a Service's pods share the load.
            offer_http2: config.service.is_none() && destination.is_loopback(),
            authority: destination.authority,
            path: destination.path,
            server_name: destination.host,
            bundle: config.bundle(),
            identity: None,
        },
        phase: None,
        waits: Waits::default(),
        side_effects: SideEffects::Unknown,
        probe: Probe { interval: SLOW_PROBES, ..Probe::default() },
    }
}

/// The inline path is served in every mode, since another replica may switch to `inline` first.
fn mounts(entry: &Entry, twin_state: &TwinState) -> Vec<Mount> {
    let scopes = [&twin_state.settings.scope].into_iter().chain(&twin_state.retiring);
    let critical = scopes.map(|scope| scope.rules_for(&entry.client_config)).reduce(Rules::widened);
    let mount = |kind, rules| Mount {
        prefix: annotations::path(kind, &twin_state.token, &entry.name),
        rules: Arc::new(rules),
    };
    vec![
        mount(PathKind::Twin, critical.unwrap_or_default()),
        mount(PathKind::Inline, Rules::default()),
    ]
}
