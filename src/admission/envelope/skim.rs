//! Reads an envelope as the apiserver writes it, and jumps over the objects.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::compact::{Compact, once};
use super::{Envelope, Operation, Request, RequestReview, Resource, UserInfo};

/// At the key `object`, reading goes on with `after_objects`.
pub fn read<'a>(start: &'a [u8], after_objects: &'a [u8]) -> Option<Envelope> {
    let mut json = Compact::new(start);
    let mut api_version = None;
    let mut kind = None;
    let mut request = None;
    json.object(|json, key| match key {
        b"apiVersion" => once(&mut api_version, json.string()),
        b"kind" => once(&mut kind, json.string()),
        b"request" => once(&mut request, read_request(json, after_objects)),
        _ => json.skip(),
    })?;
    json.end()?;
    RequestReview { api_version: api_version?, kind: kind?, request }.try_into().ok()
}

/// The end of the body, from the request's own `dryRun` field on. The marker cannot be inside a
/// JSON string, because quotes there are escaped. If it is inside an object, the braces do not
/// balance and [`read`] gives up.
pub fn after_objects(body: &[u8]) -> Option<&[u8]> {
    const MARKER: &[u8] = br#","dryRun":"#;
    static DRY_RUN: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(MARKER));
    let tail = &body[body.len().saturating_sub(TAIL_WINDOW)..];
    // The options that follow have a `dryRun` of their own, which is a list.
    let is_boolean = |rest: &&[u8]| matches!(rest.get(MARKER.len()), Some(b't' | b'f'));
    DRY_RUN.find_iter(tail).map(|at| &tail[at..]).filter(is_boolean).last()
}

const TAIL_WINDOW: usize = 1024;

fn read_request<'a>(json: &mut Compact<'a>, after_objects: &'a [u8]) -> Option<Request<'a>> {
    let mut request = Request::default();
    let mut after_objects = Some(after_objects);
    json.object(|json, key| match key {
        b"uid" => once(&mut request.uid, owned(json)),
        b"resource" => once(&mut request.resource, resource(json)),
        b"requestResource" => once(&mut request.request_resource, resource(json)),
        b"subResource" => once(&mut request.sub_resource, owned(json)),
        b"name" => once(&mut request.name, owned(json)),
        b"namespace" => once(&mut request.namespace, owned(json)),
        b"operation" => once(&mut request.operation, operation(json)),
        b"userInfo" => once(&mut request.user_info, user_info(json)),
        b"dryRun" => once(&mut request.dry_run, json.boolean()),
        b"object" => after_objects.take().map(|rest| json.jump_to(rest)),
        _ => json.skip(),
    })?;
    Some(request)
}

fn resource<'a>(json: &mut Compact<'a>) -> Option<Resource<'a>> {
    let mut group = None;
    let mut resource = None;
    json.object(|json, key| match key {
        b"group" => once(&mut group, json.string()),
        b"resource" => once(&mut resource, json.string()),
        _ => json.skip(),
    })?;
    Some(Resource { group: group.unwrap_or_default(), resource: resource? })
}

fn operation(json: &mut Compact<'_>) -> Option<Operation> {
    let word = json.plain_string()?;
    Operation::ALL.into_iter().find(|operation| operation.as_str().as_bytes() == word)
}

fn user_info(json: &mut Compact<'_>) -> Option<UserInfo> {
    let mut user = UserInfo::default();
    json.object(|json, key| match key {
        b"username" => once(&mut user.username, owned(json)),
        b"groups" => {
            let mut groups = Vec::new();
            json.list(|json| owned(json).map(|group| groups.push(group)))?;
            once(&mut user.groups, Some(groups))
        }
        _ => json.skip(),
    })?;
    Some(user)
}

fn owned(json: &mut Compact<'_>) -> Option<String> {
    json.string().map(Cow::into_owned)
}
