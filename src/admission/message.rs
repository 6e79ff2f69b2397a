//! Parses the apiserver's errors about webhooks. Only their text says which webhook is meant.

const FAILED: &str = "failed calling webhook";
const DENIED: &str = "admission webhook";

pub fn is_failed_call(message: &str) -> bool {
    message.contains(FAILED)
}

/// A failed call or a denial.
pub fn is_about_a_webhook(message: &str) -> bool {
    is_failed_call(message) || message.contains(DENIED)
}

/// The entry that could not be called.
pub fn failed_entry(message: &str) -> Option<&str> {
    Some(message.split_once(&format!("{FAILED} \""))?.1.split_once('"')?.0)
}

/// Why this entry could not be called.
pub fn failure_of<'a>(message: &'a str, entry: &str) -> Option<&'a str> {
    Some(message.split_once(&format!("{FAILED} \"{entry}\""))?.1.trim_start_matches([':', ' ']))
}

pub fn is_denial_by(message: &str, entry: &str) -> bool {
    message.contains(&format!("{DENIED} \"{entry}\""))
}

/// The entry that denied, and its text.
pub fn denial(message: &str) -> Option<(&str, &str)> {
    let (_, rest) = message.split_once(&format!("{DENIED} \""))?;
    let (entry, text) = rest.split_once("\" denied the request")?;
    Some((entry, text.trim_start_matches([':', ' '])))
}

/// The prefixes of the errors that Go's HTTP client returns before it has read any answer.
const BEFORE_AN_ANSWER: [&str; 6] =
    ["dial ", "tls: ", "x509: ", "no endpoints ", "no service port ", "service \""];

/// The message without anything that the webhook sent, which may quote an object.
pub fn without_answer(message: &str) -> String {
    // A denial's text may hold anything, even the words of a failed call.
    let is_denial = message.find(DENIED).is_some_and(|at| !is_failed_call(&message[..at]));
    let failed = if is_denial { None } else { failed_entry(message) };
    let Some(entry) = failed else {
        let (before, rest) = message.split_at(message.find(DENIED).unwrap_or(0));
        return format!("{before}{}", rest.split(": ").next().unwrap_or_default());
    };
    let cause = failure_of(message, entry).unwrap_or_default();
    let cause = cause.strip_prefix("failed to call webhook: ").unwrap_or(cause);
    // Go's HTTP client puts the method and the URL before each of its own errors.
    let cause = match cause.strip_prefix("Post \"").and_then(|rest| rest.split_once("\": ")) {
        Some((_, why)) if BEFORE_AN_ANSWER.iter().any(|start| why.starts_with(start)) => {
            cause.into()
        }
        Some((url, why)) => {
            format!("Post \"{url}\": {}", why.split('"').next().unwrap_or_default())
        }
        None if cause.starts_with("could not get REST client") => cause.into(),
        None if cause.starts_with("context deadline exceeded") => {
            "context deadline exceeded".into()
        }
        None => "it answered with an error, or with no valid review".to_owned(),
    };
    format!("{FAILED} \"{entry}\": {cause}")
}

/// The admission policy that denied. For a mutating one, the apiserver writes only "policy".
pub fn denying_policy(message: &str) -> Option<&str> {
    let (before, rest) = message.split_once("olicy '")?;
    let (policy, rest) = rest.split_once('\'')?;
    (!is_about_a_webhook(before) && rest.contains("denied request")).then_some(policy)
}

/// Whether the write hit the apiserver's own time limit. That error names no webhook.
pub fn is_timeout(message: &str) -> bool {
    message.contains("request did not complete within")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_webhook_sent_is_left_and_all_that_tells_of_the_path_is() {
        let failed =
            r#"Internal error occurred: failed calling webhook "e": failed to call webhook:"#;
        for said in [
            r#"admission webhook "e" denied the request: MARK: failed calling webhook "MARK""#
                .into(),
            format!(r#"{failed} an error on the server ("MARK") has prevented the request"#),
            format!("{failed} MARK"),
            format!(r#"{failed} Post "https://h/": malformed HTTP response "MARK""#),
            r#"failed calling webhook "e": received invalid webhook response: got "MARK""#.into(),
        ] {
            let left = without_answer(&said);
            assert!(left.contains(r#"webhook "e""#) && !left.contains("MARK"), "{left}");
        }
        let path = r#"Post "https://h/": no endpoints available for service "h""#;
        assert!(without_answer(&format!("{failed} {path}")).ends_with(path));
    }
}
