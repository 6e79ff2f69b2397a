//! The apiserver's own view, by reads alone: its counters of calls, and its proxy to each Service.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::Client;
use tokio::time::{Instant, sleep_until, timeout};

use super::dial::DIALS_AT_ONCE;
use super::{Options, Via};
use crate::k8s::failed_calls::{Counters, scrape};
use crate::k8s::snapshot::{READER_RBAC, each, why_unread};
use crate::k8s::{ApiError, api};
use crate::model::standby::UNUSED_PATH;
use crate::model::{ApiserverEvidence, CallTarget, DialResult, Gap, Role, Snapshot, Unchecked};
use crate::text::{causes, excerpt};

pub struct Watch {
    first: Result<Counters, ApiError>,
    since: Instant,
}

/// If calls have failed before, doctor watches this long to see whether more do.
const WINDOW: Duration = Duration::from_secs(3);

impl Watch {
    pub async fn start(client: &Client) -> Self {
        Self { first: scrape(client).await, since: Instant::now() }
    }

    /// Adds the apiserver's view to the snapshot. Call it after the webhooks have been dialled.
    pub async fn finish(
        self,
        client: &Client,
        snapshot: &mut Snapshot,
        options: &Options<'_>,
        shares_path: bool,
    ) {
        let is_down = |target: &CallTarget| {
            let dials = snapshot.dials_for(target);
            dials.iter().all(|dial| {
                matches!(snapshot.dials.get(dial), Some(DialResult::Down(_) | DialResult::Hung(_)))
            })
        };
        let mut targets = snapshot.call_targets();
        targets.retain(|target| {
            matches!(target.role, Role::Admission | Role::Conversion) && !is_down(target)
        });
        let mut services = BTreeSet::new();
        if options.via != Via::None {
            let called = targets.iter().filter_map(|target| target.config.service.as_ref());
            services
                .extend(called.map(|service| {
                    (service.namespace.clone(), service.name.clone(), service.port)
                }));
        }
        let ask = async |(namespace, name, port): &(String, String, u16)| {
            let path = format!(
                "{}/https:{}:{port}/proxy{UNUSED_PATH}",
                api::of_resource(client, "services", namespace).resource_url(),
                api::escaped(name)
            );
            Some(proxy(client, &path, options.timeout).await)
        };
        let proxied =
            each("asking the apiserver's proxy", services, DIALS_AT_ONCE, options.progress, ask)
                .await;
        let proxied = proxied.into_iter().map(|((namespace, name, port), result)| {
            (format!("{name}.{namespace}.svc:{port}"), result)
        });

        let counting = async {
            let first = self.first?;
            let is_open = |name: &str| {
                targets.iter().any(|target| target.entry == name) || snapshot.is_unregistered(name)
            };
            if first.failed.keys().any(|(_, name)| is_open(name)) {
                (options.progress)("watching the apiserver's calls");
                sleep_until(self.since + WINDOW).await;
            }
            let last = scrape(client).await?;
            Ok((last.calls(&first), last.policy_denials))
        };
        let counted = counting.await;
        let unread = |error: ApiError| {
            let why = why_unread(&error, READER_RBAC);
            snapshot.unchecked.push(Unchecked::new(
                Gap::NotSeen,
                "the apiserver's metrics of webhooks and admission policies",
                why,
            ));
        };
        let (calls, policy_denials) = counted.map_err(unread).unwrap_or_default();
        snapshot.apiserver = Some(ApiserverEvidence {
            calls,
            policy_denials,
            proxied: proxied.collect(),
            shares_path,
        });
    }
}

/// `None` where the request reached the server, whatever that then did.
async fn proxy(client: &Client, path: &str, limit: Duration) -> Option<DialResult> {
    let asking = async {
        let request =
            http::Request::get(path).body(Vec::new().into()).map_err(kube::Error::HttpError)?;
        let (head, body) = client.send(request).await?.into_parts();
        let body =
            http_body_util::BodyExt::collect(http_body_util::Limited::new(body, 16 << 10)).await;
        let status = body
            .ok()
            .and_then(|body| serde_json::from_slice::<serde_json::Value>(&body.to_bytes()).ok());
        // Only the apiserver's own errors have this form.
        let own = status.filter(|status| status["kind"] == "Status" && !head.status.is_success());
        Ok::<_, kube::Error>(
            own.map(|status| excerpt(status["message"].as_str().unwrap_or_default(), 300)),
        )
    };
    // Allow one timeout for the connection, and one for the handshake.
    match timeout(2 * limit, asking).await {
        Err(_) => Some(DialResult::Hung(format!("a request got no answer within {:?}", 2 * limit))),
        Ok(Err(error)) => Some(DialResult::Unknown(format!(
            "its proxy could not be asked: {}",
            excerpt(&causes(&error), 300)
        ))),
        Ok(Ok(message)) => interpret(&message?),
    }
}

/// Reads the message of a Status. The apiserver reports why its dial failed only as this text.
fn interpret(message: &str) -> Option<DialResult> {
    let has = |parts: &[&str]| parts.iter().any(|part| message.contains(part));
    match message.split_once("error trying to reach service: ") {
        // The proxy shows no client certificate, and a webhook may want one.
        Some(_) if has(&["tls: "]) => None,
        // A healthy server may hang up on a request that is not an AdmissionReview.
        Some(_) if has(&["EOF", "reset by peer", "stream error"]) => None,
        // These may come from such a server too, or from a tunnel on the way to it.
        Some((_, why)) if has(&["broken pipe", "server closed", "GOAWAY"]) => {
            Some(DialResult::Unknown(format!("its proxy lost the connection: {why}")))
        }
        Some((_, why)) if has(&["timeout", "timed out"]) => Some(DialResult::Hung(why.into())),
        Some((_, why)) if !has(&["not allowed"]) => Some(DialResult::Down(why.into())),
        // A webhook that is built as an apiserver answers in the same form.
        None if message.contains(UNUSED_PATH)
            || has(&["could not find the requested resource"]) =>
        {
            None
        }
        _ => Some(DialResult::Unknown(format!("its proxy told nothing: {message}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_hangs_up_is_not_taken_for_down() {
        let result = |why| interpret(&format!("error trying to reach service: {why}"));
        for why in [
            "EOF",
            "stream error: stream ID 1; INTERNAL_ERROR; received from peer",
            "read tcp 192.0.2.1:4000->10.244.1.2:8443: read: connection reset by peer",
            "remote error: tls: certificate required",
        ] {
            assert!(result(why).is_none(), "{why}");
        }
        for why in ["http2: server sent GOAWAY and closed the connection", "write: broken pipe"] {
            assert!(matches!(result(why), Some(DialResult::Unknown(_))), "{why}");
        }
        for why in [
            "dial tcp 10.244.1.2:8443: connect: connection refused",
            "No agent available",
            "malformed HTTP response",
        ] {
            assert!(matches!(result(why), Some(DialResult::Down(_))), "{why}");
        }
        let dropped = result("dial tcp 10.244.1.2:8443: i/o timeout");
        assert!(matches!(dropped, Some(DialResult::Hung(_))));
    }
}
