//! Asks the webhook, has [`decide`] judge the result, and acts on the decision.

use bytes::Bytes;
use http::{Response, StatusCode};
use tower::BoxError;

use super::intake::{Job, Pending};
use super::refusal::Refusal;
use crate::admission::reply::{BYPASSED, OVERRIDDEN};
use crate::admission::{Envelope, Verdict, reply};
use crate::audit::{AuditedRequest, BypassEvent, BypassId, BypassReason};
use crate::backend::{Answer, CallResponse, Failure, Lane, LaneFull, Unfinished};
use crate::clock;
use crate::policy::decision::{self, CallResult, Case, Cause, decide};
use crate::telemetry::Outcome;

type Decision<'a> = decision::Decision<'a, Answer, Failure>;

pub async fn handle(job: Job) -> Result<Response<Bytes>, BoxError> {
    Ok(match job {
        Job::Canary(answer) => reply::response(StatusCode::OK, answer),
        Job::Webhook(mut pending) => pending.handle().await?,
    })
}

impl Pending {
    async fn handle(&mut self) -> Result<Response<Bytes>, Refusal> {
        let backend = &self.matched.backend;
        let lane = Lane::of(self.criticality);
        let asked = backend.ask(&self.payload, lane, self.started).await;
        if matches!(asked, Err(LaneFull) | Ok(CallResponse { result: Err(Failure::Starved), .. })) {
            backend.record_shed(lane);
        }
        let CallResponse { result, unfinished } = asked.map_err(|LaneFull| Refusal::Overloaded)?;
        let overrides = self.proxy.overrides.load();
        let case = Case {
            route: &self.matched.route.name,
            rules: &self.matched.rules,
            overrides: &overrides,
            body: &self.payload.call.body,
            skimmed: self.payload.envelope.as_ref(),
            now: clock::now(),
        };
        let result = match result {
            Ok((answer, verdict)) => CallResult::Answered(answer, verdict),
            Err(failure @ Failure::Starved) => CallResult::GuardFailed(failure),
            Err(failure) => CallResult::WebhookFailed(failure),
        };
        let decision = decide(&case, result);

        // If the body was parsed in full, that classification replaces the quick one in the metrics
        // and the lane.
        match &decision {
            Decision::Bypass { criticality, .. } => self.criticality = Some(*criticality),
            Decision::Fail(Cause::NotCritical(_)) => self.criticality = None,
            _ => {}
        }
        self.outcome = match &decision {
            Decision::Relay(_, Verdict::Allowed { .. }) => Outcome::Allowed,
            Decision::Relay(_, Verdict::Denied(_)) => Outcome::Denied,
            Decision::Relay(_, Verdict::Unread) => Outcome::Relayed,
            Decision::Override { .. } => Outcome::Overridden,
            Decision::Bypass { .. } => Outcome::Bypassed,
            Decision::Fail(_) => Outcome::Failed,
        };
        if let (Some(bypass_id), Some(call)) = (self.audit(&decision), unfinished) {
            self.await_late_verdict(call, bypass_id);
        }
        self.respond(decision)
    }

    /// Emits a bypass event for whatever the guard admits, and tracks denial loops.
    fn audit(&self, decision: &Decision<'_>) -> Option<BypassId> {
        let loops = &self.proxy.loops;
        let (request, reason) = match decision {
            Decision::Bypass { request, .. } if self.proxy.bypasses.is_own_write(request) => {
                return None;
            }
            Decision::Bypass { request, criticality, failure } => (
                request,
                BypassReason::Failure { rule: self.matched.rules.name(*criticality), failure },
            ),
            Decision::Override { request, denial, by } => {
                loops.allowed(self.audited(request));
                (request, BypassReason::Override { name: &by.name, denial })
            }
            Decision::Relay(_, verdict) => {
                loops.observe(self.audited(self.payload.envelope.as_ref()?), verdict);
                return None;
            }
            Decision::Fail(_) => return None,
        };
        Some(self.proxy.bypasses.emit(&BypassEvent { request: self.audited(request), reason }))
    }

    /// Notes in the ledger what the webhook says in the end about a request that bypassed it.
    fn await_late_verdict(&self, call: Unfinished, bypass_id: BypassId) {
        let proxy = self.proxy.clone();
        let backend = self.matched.backend.clone();
        let payload = self.payload.clone();
        self.matched.backend.finish(call, move |verdict| {
            proxy.bypasses.conclude(&bypass_id, &verdict, &payload.call.body, &backend);
        });
    }

    fn respond(&self, decision: Decision<'_>) -> Result<Response<Bytes>, Refusal> {
        let route = &self.matched.route.name;
        let admitted = match decision {
            Decision::Relay(answer, _) => return Ok(answer),
            Decision::Override { request, by, .. } => {
                let warning =
                    format!("{OVERRIDDEN} by {:?}, which expires at {}", by.name, by.expires);
                reply::admit(&request, &warning, ("webhook-guard.overridden", &by.name))
            }
            Decision::Bypass { request, criticality, failure } => {
                let rule = self.matched.rules.name(criticality);
                let warning =
                    format!("{BYPASSED} {route} for a critical request (rule {rule}): {failure}");
                reply::admit(&request, &warning, ("webhook-guard.bypassed", rule))
            }
            Decision::Fail(Cause::NotCritical(failure)) => {
                return Err(Refusal::Webhook { route: route.clone(), failure });
            }
            Decision::Fail(Cause::GuardFailed(failure)) => return Err(Refusal::Starved(failure)),
            Decision::Fail(Cause::NotAReview(why)) => return Err(why.into()),
        };
        Ok(reply::response(StatusCode::OK, admitted))
    }

    fn audited<'a>(&'a self, envelope: &'a Envelope) -> AuditedRequest<'a> {
        let route = &self.matched.route.name;
        let call = &self.payload.call;
        AuditedRequest { route, envelope, call, lane: Lane::of(self.criticality) }
    }
}
