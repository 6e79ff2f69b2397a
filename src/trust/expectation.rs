//! What a caller will demand of the guard's own chain.

use jiff::Timestamp;

use super::{Assessment, Bundle, Identity, Problem, Purpose, assess};
use crate::route_name::RouteName;

/// A bundle and a name that the apiserver will check the guard's chain against.
#[derive(Clone, Debug, PartialEq)]
pub struct Expectation {
    /// Where it comes from, for people.
    pub source: String,
    /// The route that it applies to. `None` means every route.
    pub route: Option<RouteName>,
    pub name: Option<String>,
    pub bundle: Result<Bundle, Problem>,
}

impl Expectation {
    pub fn assess(&self, identity: &Identity, now: Timestamp) -> Assessment {
        let purpose =
            self.name.as_deref().map_or(Purpose::AnyServer, |name| Purpose::Server { name });
        match &self.bundle {
            Ok(bundle) => assess(identity.chain(), bundle, purpose, now),
            Err(problem) => Assessment {
                untrusted: Vec::new(),
                chain: vec![identity.leaf().summary()],
                problem: Some(problem.clone()),
            },
        }
    }
}
