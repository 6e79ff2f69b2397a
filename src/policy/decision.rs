//! The decision: relay the webhook's answer, override its denial, bypass it, or fail the request.
//!
//! Nothing else admits a request. A quick, partial parse is enough to route a request, but only a
//! parse of every byte can admit it.

use jiff::Timestamp;

use super::{Criticality, Override, Rules};
use crate::admission::{Denial, Envelope, NotAReview, Verdict};
use crate::route_name::RouteName;

/// A request, and the policy that applies to it.
pub struct Case<'a> {
    pub route: &'a RouteName,
    pub rules: &'a Rules,
    pub overrides: &'a [Override],
    pub body: &'a [u8],
    /// `None` for a ConversionReview, which can only be relayed.
    pub skimmed: Option<&'a Envelope>,
    pub now: Timestamp,
}

/// What came of asking the webhook. The answer `A` and the failure `F` are only passed along.
pub enum CallResult<A, F> {
    Answered(A, Verdict),
    WebhookFailed(F),
    /// The guard could not make the call, which says nothing about the webhook.
    GuardFailed(F),
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a, A, F> {
    Relay(A, Verdict),
    Override {
        request: Envelope,
        denial: Denial,
        by: &'a Override,
    },
    Bypass {
        request: Envelope,
        criticality: Criticality,
        failure: F,
    },
    /// The apiserver then applies the entry's `failurePolicy`.
    Fail(Cause<F>),
}

#[derive(Debug, PartialEq)]
pub enum Cause<F> {
    NotCritical(F),
    GuardFailed(F),
    NotAReview(NotAReview),
}

pub fn decide<'a, A, F>(case: &Case<'a>, result: CallResult<A, F>) -> Decision<'a, A, F> {
    match result {
        CallResult::Answered(_, Verdict::Denied(denial))
            if let Some((request, by)) = case.override_for(&denial) =>
        {
            Decision::Override { request, denial, by }
        }
        CallResult::Answered(answer, verdict) => Decision::Relay(answer, verdict),
        CallResult::GuardFailed(failure) => Decision::Fail(Cause::GuardFailed(failure)),
        CallResult::WebhookFailed(failure) => match Envelope::read_whole(case.body) {
            Ok(request) if let Some(criticality) = case.rules.classify(&request) => {
                Decision::Bypass { request, criticality, failure }
            }
            Ok(_) | Err(NotAReview::Conversion) => Decision::Fail(Cause::NotCritical(failure)),
            Err(why) => Decision::Fail(Cause::NotAReview(why)),
        },
    }
}

impl<'a> Case<'a> {
    fn override_for(&self, denial: &Denial) -> Option<(Envelope, &'a Override)> {
        let find = |request: &Envelope| {
            self.overrides.iter().find(|entry| entry.applies(self.route, request, denial, self.now))
        };
        // Check the partial parse first, which spares most denials a full one.
        find(self.skimmed?)?;
        let request = Envelope::read_whole(self.body).ok()?;
        find(&request).map(|by| (request, by))
    }
}

#[cfg(test)]
mod tests {
    use CallResult::{Answered, GuardFailed, WebhookFailed};

    use super::*;

    type Asked = CallResult<&'static str, &'static str>;

    const CONVERSION: &str =
        r#"{"kind":"ConversionReview","apiVersion":"apiextensions.k8s.io/v1"}"#;

    fn review(namespace: &str) -> String {
        let request = format!(
            r#"{{"uid":"u","resource":{{"resource":"pods"}},"namespace":"{namespace}","operation":"CREATE","object":{{}},"dryRun":false}}"#
        );
        format!(
            r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{request}}}"#
        )
    }

    fn denied(message: &str) -> Asked {
        Answered("answer", Verdict::Denied(Denial { message: message.into(), ..Denial::default() }))
    }

    /// `system` is critical, and until 2030 an override covers the denial "quota" in `excepted`.
    fn decided_in(year: i32, route: &str, skimmed: &str, body: &str, result: Asked) -> String {
        let rules: Rules = serde_saphyr::from_str(
            "rules: [{name: first, users: [x]}, {name: second, namespaces: [system]}]",
        )
        .unwrap();
        let overrides: Vec<Override> = serde_saphyr::from_str(
            "[{name: o, match: {namespaces: [excepted]}, denial: quota, routes: [r], expires: '2030-01-01T00:00:00Z'}]",
        )
        .unwrap();
        let skimmed = Envelope::read(skimmed.as_bytes()).ok();
        let case = Case {
            route: &route.into(),
            rules: &rules,
            overrides: &overrides,
            body: body.as_bytes(),
            skimmed: skimmed.as_ref(),
            now: format!("{year}-01-01T00:00:00Z").parse().unwrap(),
        };
        match decide(&case, result) {
            Decision::Relay(answer, _) => format!("relay {answer}"),
            Decision::Override { request, denial, by } => {
                format!("override {} in {} by {}", denial.message, request.namespace, by.name)
            }
            Decision::Bypass { request, criticality, failure } => {
                format!("bypass {failure} in {} by {}", request.namespace, rules.name(criticality))
            }
            Decision::Fail(Cause::NotAReview(_)) => "fail unreadable".into(),
            Decision::Fail(Cause::NotCritical(failure)) => format!("fail {failure}"),
            Decision::Fail(Cause::GuardFailed(failure)) => format!("fail guard {failure}"),
        }
    }

    fn decided(body: &str, result: Asked) -> String {
        decided_in(2029, "r", body, body, result)
    }

    #[test]
    fn every_verdict_is_relayed_whoever_asks() {
        for body in [&review("system"), &review("shop"), &review("excepted"), CONVERSION] {
            let [allowed, mutated] = [false, true].map(|mutated| Verdict::Allowed { mutated });
            for verdict in [allowed, mutated, Verdict::Unread] {
                assert_eq!(decided(body, Answered("answer", verdict)), "relay answer");
            }
            assert_eq!(decided(body, denied("no")), "relay answer");
        }
    }

    #[test]
    fn a_failing_webhook_is_bypassed_for_critical_requests_alone() {
        assert_eq!(
            decided(&review("system"), WebhookFailed("down")),
            "bypass down in system by second"
        );
        for body in [&review("shop"), &review("excepted"), CONVERSION] {
            assert_eq!(decided(body, WebhookFailed("down")), "fail down");
        }
    }

    #[test]
    fn the_guards_own_failure_bypasses_nothing() {
        for body in [&review("system"), &review("shop"), CONVERSION] {
            assert_eq!(decided(body, GuardFailed("full")), "fail guard full");
        }
    }

    #[test]
    fn an_override_needs_its_request_its_route_and_its_time() {
        let body = review("excepted");
        assert_eq!(decided(&body, denied("quota")), "override quota in excepted by o");
        assert_eq!(decided(&review("system"), denied("quota")), "relay answer");
        assert_eq!(decided_in(2029, "other", &body, &body, denied("quota")), "relay answer");
        assert_eq!(decided_in(2030, "r", &body, &body, denied("quota")), "relay answer");
    }

    #[test]
    fn a_skim_that_the_whole_body_contradicts_admits_nothing() {
        let decided =
            |skimmed, body: &str, result| decided_in(2029, "r", &review(skimmed), body, result);
        assert_eq!(decided("system", &review("shop"), WebhookFailed("down")), "fail down");
        assert_eq!(decided("excepted", &review("shop"), denied("quota")), "relay answer");

        let garbled = |namespace| review(namespace).replace("{}", "{]");
        assert!(Envelope::read(garbled("system").as_bytes()).is_ok());
        assert_eq!(decided("system", &garbled("system"), WebhookFailed("down")), "fail unreadable");
        assert_eq!(decided("excepted", &garbled("excepted"), denied("quota")), "relay answer");
    }
}
