//! Reads the config and the files that it names, again and again, and keeps the last good of each.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Map, Value};

use super::file::{RouteSection, TlsSection};
use super::{ConfigError, File, Flaw, Kind, values};
use crate::model::{Mount, Route, Target, Webhook};
use crate::policy::Installed;
use crate::policy::Rules;
use crate::policy::waits::Waits;
use crate::text::printable;
use crate::trust::tls::ClientAuth;
use crate::trust::{Bundle, Identity, import};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub file: File,
    pub tls: Tls,
    pub routes: Vec<Route>,
    /// What to present to each protected webhook that asks for a client certificate.
    pub protect_identities: BTreeMap<String, Identity>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// None where the guard keeps its own CA.
    pub identity: Option<Identity>,
    pub ca_bundle: Option<Bundle>,
    pub clients: Option<ClientAuth>,
}

#[derive(Clone, Default)]
pub struct Source {
    pub path: Option<PathBuf>,
    /// Top-level keys from flags, which win over the file's.
    pub flags: Map<String, Value>,
    /// The flag behind each key, for errors.
    pub flag_names: Vec<(&'static str, &'static str)>,
}

#[derive(Default)]
pub struct Loader {
    source: Source,
    last_good: Option<File>,
    /// What each file held at the last load, or why it could not be read.
    seen: BTreeMap<PathBuf, Result<Vec<u8>, String>>,
    identities: HashMap<(PathBuf, PathBuf), Identity>,
    bundles: HashMap<PathBuf, Bundle>,
    inline_files: BTreeMap<PathBuf, String>,
    tolerated: Vec<Flaw>,
}

/// The size limit for a config, and for each file that it names.
pub const MAX_MIB: usize = 16;

impl Source {
    pub fn at(path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..Self::default() }
    }

    /// Reads the config but not the files that it names, for commands that need no certificate.
    pub fn read(&self) -> Result<File, ConfigError> {
        self.parse(self.path.as_deref().map(read_named)).map_err(|flaw| self.blame(&flaw))
    }

    /// As [`Self::read`], for a file that is not on disk.
    pub fn read_from(&self, bytes: &[u8]) -> Result<File, ConfigError> {
        self.parse(Some(Ok(bytes.to_vec()))).map_err(|flaw| self.blame(&flaw))
    }

    /// Makes every check of `serve` that needs no other file.
    pub fn validate(&self, bytes: &[u8]) -> Result<Kind, ConfigError> {
        let validated = File::parse(bytes, Kind::Config).and_then(|value| {
            let (kind, file) = if values::are_values(&value) || values::lacks_a_subject(&value) {
                (Kind::Values, values::to_file(bytes, &Map::new())?)
            } else {
                (Kind::Config, File::from_value(value)?)
            };
            file.check_for_serving()?;
            for (path, text) in file.from_values.iter().flatten() {
                import::bundle(text.as_bytes())
                    .map_err(|why| Flaw::new(path.to_string_lossy(), why))?;
            }
            Ok(kind)
        });
        validated.map_err(|flaw| self.blame(&flaw))
    }

    pub fn error(&self, key: &str, why: impl ToString) -> ConfigError {
        self.blame(&Flaw::new(key, why))
    }

    fn parse(&self, bytes: Option<Result<Vec<u8>, String>>) -> Result<File, Flaw> {
        let bytes = bytes.unwrap_or(Ok(b"{}".into())).map_err(|why| Flaw::new("", why))?;
        let mut value = File::parse(&bytes, Kind::Config)?;
        if values::are_values(&value) {
            return values::to_file(&bytes, &self.flags);
        }
        if let Some(sections) = value.as_object_mut() {
            sections.extend(self.flags.clone());
        }
        File::from_value(value)
    }

    fn blame(&self, flaw: &Flaw) -> ConfigError {
        let from_flag = self.flags.keys().any(|key| flaw.key.starts_with(key));
        let flag = self.flag_names.iter().find(|(key, _)| from_flag && *key == flaw.key);
        let file = match &self.path {
            Some(path) if flag.is_none() => path.display().to_string(),
            _ => String::new(),
        };
        let parts = [file.as_str(), flag.map_or(&*flaw.key, |(_, flag)| flag), &flaw.why];
        let text = parts.into_iter().filter(|part| !matches!(*part, "" | ".")).join(": ");
        ConfigError(printable(&text).into_owned())
    }
}

impl Loader {
    pub fn new(source: Source) -> Self {
        Self { source, ..Self::default() }
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Compares contents, since a Secret's symlink swap raises no write event.
    pub fn is_stale(&self) -> bool {
        self.seen.iter().any(|(path, seen)| read_named(path) != *seen)
    }

    /// Makes what the files hold now the baseline for [`Self::is_stale`], without loading it.
    pub fn mark_seen(&mut self) {
        self.seen.iter_mut().for_each(|(path, seen)| *seen = read_named(path));
    }

    /// After the first success, whatever is bad is reported beside a config made of the last good
    /// parts. So a typo in the file does not stop a certificate from rotating, nor the reverse.
    pub fn load(&mut self) -> Result<(Config, Vec<ConfigError>), ConfigError> {
        self.seen.clear();
        let bytes = self.source.path.clone().map(|path| self.read(&path));
        let mut config = self.source.parse(bytes).and_then(|file| self.resolve(file));
        if let Some(last_good) = self.last_good.clone()
            && let Err(flaw) = config
        {
            self.tolerated = vec![flaw];
            config = self.resolve(last_good);
        }
        let problems =
            self.tolerated.drain(..).map(|flaw| self.source.blame(&flaw)).dedup().collect();
        let config = config.map_err(|flaw| self.source.blame(&flaw))?;
        self.last_good = Some(config.file.clone());
        Ok((config, problems))
    }

    fn resolve(&mut self, file: File) -> Result<Config, Flaw> {
        file.check_for_serving()?;
        self.inline_files = file.from_values.clone().unwrap_or_default();
        let tls = self.tls(&file.tls)?;
        // A static route cannot see the cluster, so it has no evidence of which platforms are
        // installed.
        let rules = Arc::new(file.policy().rules(&Installed::default()));
        let routes =
            file.routes.iter().enumerate().map(|(at, route)| self.route(at, route, &rules));
        let routes = routes.collect::<Result<_, _>>()?;
        let mut protect_identities = BTreeMap::new();
        for (at, protect) in file.cluster.iter().flat_map(|cluster| &cluster.protect).enumerate() {
            let keys =
                ["clientCert", "clientKey"].map(|key| format!("cluster.protect[{at}].{key}"));
            let identity = self.identity(keys, [&protect.client_cert, &protect.client_key])?;
            protect_identities.extend(identity.map(|identity| (protect.name.clone(), identity)));
        }
        Ok(Config { file, tls, routes, protect_identities })
    }

    fn tls(&mut self, tls: &TlsSection) -> Result<Tls, Flaw> {
        let keys = ["tls.cert".into(), "tls.key".into()];
        let identity = self.identity(keys, [&tls.cert, &tls.key])?;
        let mut bundle = |key, path: &Option<PathBuf>| {
            path.as_ref().map(|path| self.bundle(key, path)).transpose()
        };
        let client_ca = bundle("tls.clientCa", &tls.client_ca)?;
        let ca_bundle = bundle("tls.caBundle", &tls.ca_bundle)?;
        Ok(Tls {
            identity,
            ca_bundle,
            clients: client_ca.map(|bundle| ClientAuth { bundle, names: tls.client_names.clone() }),
        })
    }

    fn route(
        &mut self,
        at: usize,
        route: &RouteSection,
        rules: &Arc<Rules>,
    ) -> Result<Route, Flaw> {
        let key = |key| format!("routes[{at}].backend.{key}");
        let backend = &route.backend;
        let url = &route.backend.url;
        Ok(Route {
            name: route.name.as_str().into(),
            mounts: vec![Mount {
                prefix: route.prefix.trim_end_matches('/').to_owned(),
                rules: rules.clone(),
            }],
            webhook: Webhook {
                target: Target::Host(url.host.clone(), url.port),
                authority: url.authority.clone(),
                path: url.path.clone(),
                server_name: backend.server_name.clone().unwrap_or_else(|| url.host.clone()),
                bundle: Ok(self.bundle(&key("ca"), &backend.ca)?),
                identity: self.identity(
                    [key("clientCert"), key("clientKey")],
                    [&backend.client_cert, &backend.client_key],
                )?,
                offer_http2: true,
            },
            phase: None,
            waits: Waits { max_wait: route.max_wait.map(|wait| wait.0), ..Waits::default() },
            side_effects: route.side_effects,
            probe: (&route.probe).into(),
        })
    }

    fn identity(
        &mut self,
        [cert_key, key_key]: [String; 2],
        paths: [&Option<PathBuf>; 2],
    ) -> Result<Option<Identity>, Flaw> {
        let [Some(cert), Some(key)] = paths else { return Ok(None) };
        let cert = self.beside_config(cert);
        let key = self.beside_config(key);
        let chain = self.read(&cert);
        let secret = self.read(&key);
        let fresh = chain.map_err(|why| Flaw::new(&cert_key, why)).and_then(|chain| {
            let secret = secret.map_err(|why| Flaw::new(&key_key, why))?;
            Identity::from_pem(&chain, &secret).map_err(|why| {
                let blamed = if why.is_about_the_key() { &key_key } else { &cert_key };
                Flaw::new(blamed, format!("{} and {}: {why}", cert.display(), key.display()))
            })
        });
        or_last_good(&mut self.identities, (cert, key), fresh, &mut self.tolerated).map(Some)
    }

    fn bundle(&mut self, key: &str, path: &Path) -> Result<Bundle, Flaw> {
        let inline = self.inline_files.get(path).map(|text| Ok(text.clone().into_bytes()));
        let path = self.beside_config(path);
        let parse = |bytes: Vec<u8>| {
            import::bundle(&bytes).map_err(|why| format!("{}: {why}", path.display()))
        };
        let fresh = inline
            .unwrap_or_else(|| self.read(&path))
            .and_then(parse)
            .map_err(|why| Flaw::new(key, why));
        or_last_good(&mut self.bundles, path, fresh.map(|(bundle, _)| bundle), &mut self.tolerated)
    }

    /// Symlinks are left unresolved, so that a swap is followed.
    fn beside_config(&self, path: &Path) -> PathBuf {
        self.source.path.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).join(path)
    }

    fn read(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        self.seen.entry(path.to_owned()).or_insert_with(|| read_named(path)).clone()
    }
}

fn or_last_good<K: Eq + std::hash::Hash, V: Clone>(
    good: &mut HashMap<K, V>,
    key: K,
    fresh: Result<V, Flaw>,
    tolerated: &mut Vec<Flaw>,
) -> Result<V, Flaw> {
    match (fresh, good.get(&key)) {
        (Ok(value), _) => Ok(good.entry(key).insert_entry(value).get().clone()),
        (Err(flaw), None) => Err(flaw),
        (Err(flaw), Some(last)) => {
            tolerated.push(flaw);
            Ok(last.clone())
        }
    }
}

fn read_named(path: &Path) -> Result<Vec<u8>, String> {
    read_file(path, std::fs::File::open(path), MAX_MIB)
}

/// Reads what was opened at `path`, and refuses `limit_mib` or more.
pub fn read_file(
    path: &Path,
    opened: io::Result<impl Read>,
    limit_mib: usize,
) -> Result<Vec<u8>, String> {
    let path = path.display();
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    match opened.and_then(|file| file.take(limit as u64).read_to_end(&mut bytes)) {
        Ok(length) if length < limit => Ok(bytes),
        Ok(_) => Err(format!("{path} is over {limit_mib} MiB; check the path")),
        Err(error) => {
            Err(format!("cannot read {path}: {error}; check the path and its permissions"))
        }
    }
}
