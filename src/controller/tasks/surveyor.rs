//! Works out what each configuration could do to a cold start, on a thread of its own.
//!
//! That can take seconds in a large cluster. The loop goes by the last result meanwhile, so it
//! answers a failure at once.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use super::Context;
use crate::analysis::{self, Cycle, Survey};
use crate::model::coverage::Coverage;
use crate::model::objects::Namespace;
use crate::model::selector::Labels;
use crate::model::twin_state::Mode;
use crate::model::{Configurations, Snapshot};
use crate::policy::Installed;

#[derive(Debug, Default, PartialEq)]
pub struct SurveyInput {
    /// The originals, with nothing but their entries, and without the guard's conditions.
    pub configurations: Configurations,
    /// The labels of the critical namespaces and of the webhooks' own.
    pub namespaces: BTreeMap<String, Arc<Labels>>,
    pub installed: Installed,
    pub coverage: Coverage,
    /// Of the webhooks that block each other, the Services whose pods' account a ClusterRoleBinding
    /// names.
    pub bound: BTreeSet<String>,
}

#[derive(Default)]
pub struct SurveyResult {
    pub of: Arc<SurveyInput>,
    pub survey: Survey,
    /// The groups of webhooks that would keep each other from starting, even with the guard
    /// running.
    pub cycles: Vec<Cycle>,
}

impl SurveyResult {
    pub fn new(input: Arc<SurveyInput>) -> Self {
        let namespace = |(name, labels): (&String, &Arc<Labels>)| {
            let mut namespace = Namespace::default();
            namespace.metadata.labels = Labels::clone(labels);
            (name.clone(), namespace)
        };
        let snapshot = Snapshot {
            is_live: true,
            configurations: input.configurations.clone(),
            namespaces: input.namespaces.iter().map(namespace).collect(),
            installed: input.installed.clone(),
            ..Snapshot::default()
        };
        let coverage = &input.coverage;
        let survey = Survey::of(&snapshot, coverage);
        // Without discovery, the webhooks that are not named are none of this guard's business.
        let cycles =
            if coverage.discover.as_ref().is_some_and(|discover| discover.mode != Mode::Observe) {
                analysis::cycles_left(&snapshot, coverage, &survey, &input.bound)
            } else {
                Vec::new()
            };
        Self { of: input, survey, cycles }
    }
}

impl Context {
    pub(super) async fn survey(mut self) -> Infallible {
        let mut last = None;
        loop {
            let is_new = |input: &Arc<SurveyInput>| last.as_ref() != Some(input);
            let input = self.wait_for(|requests| requests.survey.clone().filter(is_new)).await;
            last = Some(input.clone());
            match tokio::task::spawn_blocking(|| SurveyResult::new(input)).await {
                Ok(surveyed) => {
                    self.published.send_modify(|published| published.surveyed = Arc::new(surveyed))
                }
                Err(error) => tracing::error!(%error, "the analysis of the webhooks failed"),
            }
        }
    }
}
