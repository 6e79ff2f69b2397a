//! The decision: relay the webhook's answer, admit without it, or fail.

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};
use tower::BoxError;

use super::CANARY_DENIAL;
use super::intake::{Job, Pending};
use super::refusal::Refusal;
use super::stack::json;
use crate::admission::{Denial, Envelope, Verdict, reply};
use crate::backend::{Answer, Failure};
use crate::capacity::Lane;
use crate::ledger::{Admission, Review, Ticket};
use crate::telemetry::Outcome;

type Asked = Result<(Answer, Verdict), Failure>;

/// How long a webhook may still give its verdict on a request that was bypassed.
const LATE_VERDICT_LIMIT: Duration = Duration::from_secs(30);

pub async fn answer(job: Job) -> Result<Response<Bytes>, BoxError> {
    Ok(match job {
        Job::Canary(envelope) => json(StatusCode::OK, reply::deny(&envelope, CANARY_DENIAL)),
        Job::Review(mut pending) if pending.criticality.is_some() => pending.critical().await?,
        Job::Review(mut pending) => pending.ordinary().await?,
    })
}

impl Pending {
    /// Always tried against the webhook, whatever its health.
    async fn ordinary(&mut self) -> Result<Response<Bytes>, Refusal> {
        let wait = self.timeout.for_ordinary();
        let deadline = self.started + wait;
        let asking = self.way.backend.ask(
            &self.question.call,
            self.question.envelope.as_ref(),
            Lane::Ordinary,
            deadline,
        );
        match timeout_at(deadline, asking).await.unwrap_or(Err(Failure::Timeout(wait))) {
            Ok((answer, verdict)) => Ok(self.relay(answer, &verdict)),
            Err(failure) => self.failed(failure).map(|(response, _)| response),
        }
    }

    async fn critical(&mut self) -> Result<Response<Bytes>, Refusal> {
        if let Some(outage) = self.way.backend.outage() {
            let envelope = self.confirm()?;
            let (response, ticket) = self.bypass(&envelope, outage)?;
            if self.way.backend.take_trial(&envelope) {
                self.await_late_verdict(self.ask(Instant::now()), ticket);
            }
            return Ok(response);
        }
        let wait = self.timeout.for_critical(self.way.route.max_wait);
        let mut asking = Box::pin(self.ask(self.started + wait));
        // However slowly the body came, the webhook gets half of the wait.
        match tokio::time::timeout(
            wait.saturating_sub(self.started.elapsed()).max(wait / 2),
            &mut asking,
        )
        .await
        {
            Ok(Ok((answer, verdict))) => Ok(self.relay(answer, &verdict)),
            Ok(Err(failure)) => self.failed(failure).map(|(response, _)| response),
            Err(_) => {
                let (response, ticket) = self.failed(Failure::Timeout(wait))?;
                self.await_late_verdict(asking, ticket);
                Ok(response)
            }
        }
    }

    /// A call that can outlive this request.
    fn ask(&self, retry_until: Instant) -> impl Future<Output = Asked> + Send + use<> {
        let (backend, question) = (self.way.backend.clone(), self.question.clone());
        let lane = Lane::of(self.criticality);
        async move { backend.ask(&question.call, question.envelope.as_ref(), lane, retry_until).await }
    }

    fn await_late_verdict(
        &self,
        asking: impl Future<Output = Asked> + Send + 'static,
        ticket: Ticket,
    ) {
        let (proxy, backend) = (self.proxy.clone(), self.way.backend.clone());
        self.way.backend.leave_running(&self.question.call, async move {
            if let Ok(Ok((_, verdict))) = tokio::time::timeout(LATE_VERDICT_LIMIT, asking).await {
                backend.record_verdict();
                proxy
                    .ledger
                    .settle(&ticket, &verdict)
                    .inspect(|result| backend.metrics.count_recheck(*result));
            }
        });
    }

    fn relay(&mut self, answer: Answer, verdict: &Verdict) -> Response<Bytes> {
        if let Some(envelope) = &self.question.envelope {
            self.way.backend.record_verdict();
            match verdict {
                Verdict::Allowed { .. } => self.proxy.loops.allowed(self.review(envelope)),
                Verdict::Denied(denial) => match self.lift(denial) {
                    Some(response) => {
                        self.outcome = Outcome::Overridden;
                        return response;
                    }
                    None => self.proxy.loops.denied(
                        self.review(envelope),
                        denial,
                        std::time::Instant::now(),
                    ),
                },
                Verdict::Unread => {}
            }
        }
        self.outcome = match verdict {
            Verdict::Allowed { .. } => Outcome::Allowed,
            Verdict::Denied(_) => Outcome::Denied,
            Verdict::Unread => Outcome::Relayed,
        };
        answer
    }

    /// Admits a denied request, where an override covers it.
    fn lift(&self, denial: &Denial) -> Option<Response<Bytes>> {
        let overrides = self.proxy.overrides.load();
        let covering = |envelope: &Envelope| {
            overrides
                .iter()
                .find(|lift| lift.applies(&self.way.route.name, envelope, denial, Timestamp::now()))
        };
        covering(self.question.envelope.as_ref()?)?;
        let envelope = Envelope::read_whole(&self.question.call.body).ok()?;
        let lift = covering(&envelope)?;
        self.proxy
            .ledger
            .record(self.review(&envelope), &Admission::Overridden { name: &lift.name, denial });
        self.proxy.loops.allowed(self.review(&envelope));
        let warning = format!(
            "the webhook's denial was overridden by {:?}, which expires at {}",
            lift.name, lift.expires
        );
        Some(json(
            StatusCode::OK,
            reply::admit(&envelope, &warning, ("webhook-guard.overridden", &lift.name)),
        ))
    }

    fn failed(&mut self, failure: Failure) -> Result<(Response<Bytes>, Ticket), Refusal> {
        if matches!(failure, Failure::Starved) {
            return Err(Refusal::Starved(failure));
        }
        if self.question.envelope.is_none() {
            self.way.backend.record_failure(&failure);
            return Err(self.refuse(failure));
        }
        let envelope = self.confirm()?;
        match Lane::of(self.criticality) {
            Lane::Core => self.way.backend.record_core_failure(
                &failure,
                &self.question.call,
                &envelope,
                self.started,
            ),
            Lane::TenantCritical | Lane::Ordinary => self.way.backend.record_failure(&failure),
        }
        self.bypass(&envelope, failure)
    }

    /// Reads every byte, and classifies again: the quick read is never grounds for admitting.
    fn confirm(&mut self) -> Result<Envelope, Refusal> {
        let envelope = Envelope::read_whole(&self.question.call.body)?;
        self.criticality = self.way.rules.classify(&envelope);
        Ok(envelope)
    }

    /// The only place that admits a request for a failure. `envelope` is from [`Self::confirm`].
    fn bypass(
        &mut self,
        envelope: &Envelope,
        failure: Failure,
    ) -> Result<(Response<Bytes>, Ticket), Refusal> {
        let Some(criticality) = self.criticality else { return Err(self.refuse(failure)) };
        self.outcome = Outcome::Bypassed;
        let rule = self.way.rules.name(criticality);
        let ticket = self
            .proxy
            .ledger
            .record(self.review(envelope), &Admission::Bypassed { rule, failure: &failure });
        let warning = format!(
            "bypassed the failing webhook {} for a critical request (rule {rule}): {failure}",
            self.way.route.name
        );
        Ok((
            json(
                StatusCode::OK,
                reply::admit(envelope, &warning, ("webhook-guard.bypassed", rule)),
            ),
            ticket,
        ))
    }

    fn refuse(&self, failure: Failure) -> Refusal {
        Refusal::Webhook { route: self.way.route.name.clone(), failure }
    }

    fn review<'a>(&'a self, envelope: &'a Envelope) -> Review<'a> {
        Review {
            route: &self.way.route.name,
            envelope,
            call: &self.question.call,
            lane: Lane::of(self.criticality),
        }
    }
}
