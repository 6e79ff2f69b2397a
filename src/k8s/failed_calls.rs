//! Learns of the apiserver's failed calls to webhooks, from its metrics and from controllers'
//! Events.
//!
//! A tenant can cause failed calls, so they only make a webhook suspect. They prove nothing.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::AsyncBufReadExt;
use kube::Client;
use kube::api::DynamicObject;

use super::cache::{Cache, Query};
use super::{ApiError, api, within};
use crate::admission::{Phase, message};
use crate::clock;
use crate::model::Calls;
use crate::model::objects::Event;

/// One apiserver's counts, by phase and entry name.
#[derive(Debug, Default, PartialEq)]
pub struct Counters {
    /// When it started, which tells one apiserver from another.
    pub process: String,
    pub failed: BTreeMap<(Phase, String), u64>,
    made: BTreeMap<(Phase, String), u64>,
    denied: BTreeMap<(Phase, String), u64>,
    http_errors: BTreeMap<(Phase, String), u16>,
    /// By an admission policy's name and its binding's.
    pub policy_denials: BTreeMap<(String, String), u64>,
}

/// Reports each failed call that an Event mentions, until it is dropped.
pub struct EventWatch(Cache<()>);

/// An Event older than this belongs to an earlier outage.
const EVENT_SECONDS: i64 = 30;

/// Reads the apiserver's metrics line by line, since they run to megabytes.
pub async fn scrape(client: &Client) -> Result<Counters, ApiError> {
    within(20, async {
        let request =
            http::Request::get("/metrics").body(Vec::new()).map_err(kube::Error::HttpError)?;
        let mut text = pin!(client.request_stream(request).await?);
        let mut counters = Counters::default();
        let mut line = String::new();
        while text.read_line(&mut line).await.map_err(kube::Error::ReadEvents)? > 0 {
            counters.add(line.trim_end());
            line.clear();
        }
        Ok(counters)
    })
    .await
}

impl Counters {
    fn add(&mut self, line: &str) -> Option<()> {
        if let Some(started) = line.strip_prefix("process_start_time_seconds ") {
            self.process = started.to_owned();
        }
        let (series, count) = line.strip_prefix("apiserver_")?.rsplit_once(' ')?;
        let count = || count.parse::<f64>().ok().map(|count| count as u64);
        let label = |name: &str| {
            let mut pairs = series.split(['{', ',', '}']);
            pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
        };
        let add = |total: &mut u64| count().map(|count| *total = total.saturating_add(count));
        let metric = series.split_once('{')?.0;
        if metric == "validating_admission_policy_check_total"
            && label("enforcement_action")? == "deny"
        {
            let key = (label("policy")?.into(), label("policy_binding")?.into());
            return add(self.policy_denials.entry(key).or_default());
        }
        // A scrape reads one metric after another, while calls go on. So the total and the failures
        // must come from the same series. Otherwise calls that fail during the scrape would look
        // like successes.
        let (is_call, is_failure) = match metric.strip_prefix("admission_webhook_")? {
            "admission_duration_seconds_count" => (label("rejected")? == "false", false),
            "rejection_count" => (true, label("error_type")? == "calling_webhook_error"),
            "fail_open_count" => (false, true),
            _ => return None,
        };
        let phase = if label("type")? == "admit" { Phase::Mutating } else { Phase::Validating };
        let key = (phase, label("name")?.to_owned());
        let code = label("rejection_code").and_then(|code| code.parse().ok());
        let is_denial = label("error_type") == Some("no_error") && code != Some(429);
        // The apiserver gives 503 to each failure that has no code of its own.
        if let Some(code) = code.filter(|code| is_failure && *code != 503) {
            self.http_errors.insert(key.clone(), code);
        }
        let counts = [
            (is_call, &mut self.made),
            (is_failure, &mut self.failed),
            (is_denial, &mut self.denied),
        ];
        for (_, counts) in counts.into_iter().filter(|(applies, _)| *applies) {
            add(counts.entry(key.clone()).or_default());
        }
        Some(())
    }

    /// Returns each entry's calls in total, and since `before`. If `before` came from another
    /// apiserver, the second is zero.
    pub fn calls(&self, before: &Self) -> BTreeMap<(Phase, String), (Calls, Calls)> {
        let before = if before.process == self.process { before } else { self };
        let of = |key: &(Phase, String)| {
            let count = |counts: &BTreeMap<_, u64>| counts.get(key).copied().unwrap_or_default();
            let ever = Calls {
                made: count(&self.made),
                failed: count(&self.failed),
                denied: count(&self.denied),
                http_error: self.http_errors.get(key).copied(),
            };
            let lately = Calls {
                made: ever.made.saturating_sub(count(&before.made)),
                failed: ever.failed.saturating_sub(count(&before.failed)),
                denied: ever.denied.saturating_sub(count(&before.denied)),
                ..ever
            };
            (key.clone(), (ever, lately))
        };
        self.made.keys().chain(self.failed.keys()).map(of).collect()
    }

    /// The entries that have answered this apiserver at least once.
    pub fn answered(&self) -> impl Iterator<Item = &(Phase, String)> {
        self.made
            .iter()
            .filter(|(key, made)| Some(*made) > self.failed.get(key))
            .map(|(key, _)| key)
    }

    pub fn risen_since<'a>(
        &'a self,
        before: &'a Self,
    ) -> impl Iterator<Item = &'a (Phase, String)> {
        self.failed
            .iter()
            .filter(|(key, count)| Some(*count) > before.failed.get(key))
            .map(|(key, _)| key)
    }
}

impl EventWatch {
    /// `on_failure` gets the name of the entry. No Event is kept.
    pub fn start(
        client: &Client,
        namespace: &str,
        on_failure: impl Fn(&str) + Send + Sync + 'static,
    ) -> Self {
        let read = move |object: DynamicObject, _: Option<&()>| {
            let event: Event = api::view(object)?;
            let age = clock::now().duration_since(event.time()?).as_secs();
            let entry = message::failed_entry(&event.message)?;
            if age.abs() < EVENT_SECONDS {
                on_failure(entry);
            }
            None
        };
        let query = Query {
            fields: Some("reason=FailedCreate".into()),
            is_optional: true,
            skips_list: true,
            ..Query::default()
        };
        let events = api::api(client, ("", "v1", "Event"), namespace);
        Self(Cache::start(events, query, &Arc::default(), Box::new(read)))
    }

    pub fn error(&self) -> Option<ApiError> {
        self.0.contents().error().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Counters {
        let mut counters = Counters::default();
        for line in text.lines() {
            counters.add(&format!("apiserver_admission_webhook_{line}"));
        }
        counters
    }

    #[test]
    fn calls_that_fail_during_a_scrape_are_not_taken_for_successes() {
        let counters = read(
            r#"admission_duration_seconds_count{name="dead",rejected="true",type="admit"} 459
admission_duration_seconds_count{name="mixed",rejected="true",type="admit"} 7
admission_duration_seconds_count{name="mixed",rejected="false",type="admit"} 1
rejection_count{error_type="calling_webhook_error",name="dead",type="admit"} 457
rejection_count{error_type="calling_webhook_error",name="mixed",type="admit"} 5
rejection_count{error_type="no_error",name="mixed",type="admit"} 2"#,
        );
        let calls = counters.calls(&Counters::default()).into_values();
        assert_eq!(
            Vec::from_iter(calls.map(|(ever, _)| (ever.made, ever.failed))),
            [(457, 457), (8, 5)]
        );
    }

    #[test]
    fn only_failed_calls_count_and_a_new_series_is_a_rise() {
        let before = read(r#"fail_open_count{name="same",type="admit"} 2"#);
        let after = read(
            r#"fail_open_count{name="same",type="admit"} 2
rejection_count{error_type="no_error",name="denies",type="admit"} 9
rejection_count{error_type="calling_webhook_error",name="new",operation="CREATE",type="validating"} 1e+06
request_total{name="busy",type="admit"} 9
fail_open_count{name="cut"#,
        );
        assert_eq!(
            Vec::from_iter(after.risen_since(&before)),
            [&(Phase::Validating, "new".into())]
        );
    }
}
