//! Runs `doctor`: loads a snapshot, dials what the apiserver calls, and has the checks judge it.

mod apiserver;
mod dial;

use std::time::Duration;

pub use self::dial::{Dialer, Via};
use crate::analysis::{self, Commands, Criteria, Report};
use crate::config::File;
use crate::k8s::snapshot::{self, Progress, Purpose};
use crate::k8s::{Access, ApiError};
use crate::model::Snapshot;

/// How to look at a cluster.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub via: Via,
    /// For a connection, and again for its handshake.
    pub timeout: Duration,
    pub purpose: Purpose,
    pub progress: Progress<'a>,
}

/// Without a `config`, the default presets apply.
pub fn criteria(config: Option<&File>, expiry_window: Duration, access: &Access) -> Criteria {
    Criteria {
        policy: config.map(File::policy).unwrap_or_default(),
        has_config: config.is_some(),
        coverage: config.filter(|file| file.cluster.is_some()).map(File::coverage),
        expiry_window,
        commands: Commands { flags: access.flags(), helm_flags: access.helm_flags() },
    }
}

pub fn check(snapshot: &Snapshot, criteria: &Criteria) -> Report {
    analysis::check(snapshot, criteria)
}

/// Fails only where nothing at all can be read.
pub async fn check_cluster(
    access: &Access,
    criteria: &Criteria,
    options: &Options<'_>,
) -> Result<Report, ApiError> {
    let client = access.connect().await?;
    let loading = snapshot::load(&client, &criteria.policy, options.purpose, options.progress);
    // The guard's timer skips this, since the guard tests webhooks through the apiserver itself.
    let watching = async {
        if options.purpose == Purpose::Timer {
            None
        } else {
            Some(apiserver::Watch::start(&client).await)
        }
    };
    let (dialer, watch, loaded) = tokio::join!(Dialer::new(&client, options), watching, loading);
    let mut loaded = loaded?;
    let targets = loaded.call_targets();
    dialer.dial_all(&mut loaded, &targets, options.progress).await;
    if let Some(watch) = watch {
        watch.finish(&client, &mut loaded, options, dialer.shares_path()).await;
    }
    Ok(check(&loaded, criteria))
}
