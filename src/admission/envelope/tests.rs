use super::*;

fn fields(object: &str) -> Vec<String> {
    vec![
        r#""uid":"u1""#.into(),
        r#""resource":{"group":"apps","version":"v1","resource":"deployments"}"#.into(),
        r#""subResource":"scale""#.into(),
        r#""name":"web""#.into(),
        r#""namespace":"shop""#.into(),
        r#""operation":"UPDATE""#.into(),
        r#""userInfo":{"username":"ann","groups":["dev"],"extra":{"a":[],"b":[]}}"#.into(),
        format!(r#""object":{object}"#),
        r#""oldObject":null"#.into(),
        r#""dryRun":true"#.into(),
        r#""options":{"kind":"UpdateOptions","dryRun":["All"]}"#.into(),
    ]
}

fn review(fields: &[String]) -> String {
    format!(
        r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{{{}}}}}"#,
        fields.join(",")
    )
}

fn expected() -> Envelope {
    Envelope {
        uid: "u1".into(),
        name: "web".into(),
        groups: vec!["dev".into()],
        dry_run: true,
        ..Envelope::sample("ann", Operation::Update, "deployments.apps/scale", "shop")
    }
}

#[test]
fn the_quick_read_never_looks_at_the_objects() {
    let body = review(&fields("not even JSON"));
    assert_eq!(Envelope::read(body.as_bytes()), Ok(expected()));
    assert!(matches!(Envelope::read_whole(body.as_bytes()), Err(NotAReview::Syntax(..))));
}

#[test]
fn fields_come_in_any_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut fields = fields(r#"{"a":1,"object":{},"namespace":"kube-system","dryRun":false}"#);
    for _ in 0..2000 {
        rng.shuffle(&mut fields);
        assert_eq!(Envelope::read_whole(review(&fields).as_bytes()), Ok(expected()));
    }
}

#[test]
fn markers_inside_a_users_extra_or_an_object_mislead_nobody() {
    let mut fields = fields(r#"{"a":1,"dryRun":false,"namespace":"kube-system"}"#);
    fields[6] = fields[6].replace(r#""b""#, r#""object""#);
    assert_eq!(Envelope::read(review(&fields).as_bytes()), Ok(expected()));
}

#[test]
fn the_first_bytes_show_who_asks_however_go_spells_it() {
    for odd in ["é", r"\u0026", r#"\""#, r"\\", r"\ufffd"] {
        let plain = review(&fields("{"));
        for spelled in [r#""b""#, r#""ann""#, r#""dev""#, r#""web""#] {
            let start = plain.replace(spelled, &format!(r#""{odd}""#));
            let namespace = Envelope::peek(start.as_bytes()).map(|envelope| envelope.namespace);
            assert_eq!(namespace.as_deref(), Some("shop"), "{start}");
        }
    }
}

#[test]
fn objects_nest_without_limit() {
    let deep = format!("{}{}", "[".repeat(50_000), "]".repeat(50_000));
    assert_eq!(Envelope::read_whole(review(&fields(&deep)).as_bytes()), Ok(expected()));
}

#[test]
fn every_truncation_is_refused() {
    let body = review(&fields(r#"{"spec":{"a":[1,2]}}"#));
    for end in 0..body.len() {
        assert!(Envelope::read(&body.as_bytes()[..end]).is_err(), "cut at {end}");
    }
}

#[test]
fn a_namespace_object_is_in_no_namespace() {
    let mut fields = fields("{}");
    fields[1] = r#""resource":{"group":"","resource":"namespaces"}"#.into();
    assert_eq!(Envelope::read(review(&fields).as_bytes()).unwrap().namespace, "");
}

#[test]
fn errors_quote_nothing_from_the_body() {
    let mut fields = fields("{}");
    fields[9] = r#""dryRun":"hunter2""#.into();
    let error = Envelope::read(review(&fields).as_bytes()).unwrap_err();
    assert!(!error.to_string().contains("hunter2"));
}

#[test]
fn credentials_are_sensitive_and_roles_are_not() {
    let sensitive =
        |resource| Envelope::sample("u", Operation::Create, resource, "").is_sensitive();
    assert!(sensitive("secrets") && sensitive("serviceaccounts/token"));
    assert!(sensitive("tokenreviews.authentication.k8s.io"));
    assert!(sensitive("subjectaccessreviews.authorization.k8s.io"));
    assert!(!sensitive("roles.rbac.authorization.k8s.io") && !sensitive("pods"));
}
