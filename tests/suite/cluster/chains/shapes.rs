//! The shapes, each with the explanation that the guard should give. The apiserver gives the verdict.

use super::forge::*;

pub struct Shape {
    pub label: &'static str,
    /// A problem's code, or `trusted`.
    pub expected: &'static str,
    pub served: Vec<Cert>,
    pub bundle: String,
}

#[derive(Default)]
struct Shapes(Vec<Shape>);

pub fn all() -> Vec<Shape> {
    let mut shapes = Shapes::default();
    shapes.leaves();
    shapes.roots();
    shapes.intermediates();
    shapes.keys();
    shapes.bundles();
    shapes.0
}

impl Shapes {
    fn add(
        &mut self,
        label: &'static str,
        expected: &'static str,
        served: &[&Cert],
        bundle: &[&Cert],
    ) {
        let served = served.iter().map(|cert| (*cert).clone()).collect();
        self.0.push(Shape {
            label,
            expected,
            served,
            bundle: bundle.iter().map(|cert| cert.pem()).collect(),
        });
    }

    fn pair(&mut self, label: &'static str, expected: &'static str, leaf: Draft, root: Draft) {
        self.add(label, expected, &[&leaf.signed_by(&root)], &[&root.self_signed()]);
    }

    fn leaves(&mut self) {
        let (root, leaf) = (Draft::ca("root"), Draft::leaf());
        let leaf = || leaf.clone();
        for (label, expected, leaf) in [
            ("plain", "trusted", leaf()),
            ("leaf expired", "expired", leaf().with(|l| l.days = (-9, -1))),
            ("leaf not yet valid", "not-yet-valid", leaf().with(|l| l.days = (1, 9))),
            (
                "only the cluster.local name",
                "wrong-name",
                leaf().names(&["hook.shop.svc.cluster.local"]),
            ),
            ("trailing dot", "wrong-name", leaf().names(&["hook.shop.svc."])),
            ("upper case", "trusted", leaf().names(&["HOOK.Shop.SVC"])),
            ("one of several names", "trusted", leaf().names(&["hook", "hook.shop", HOST])),
            ("wildcard", "trusted", leaf().names(&["*.shop.svc"])),
            ("wildcard for two labels", "wrong-name", leaf().names(&["*.svc"])),
            ("partial wildcard", "wrong-name", leaf().names(&["h*.shop.svc"])),
            ("inner wildcard", "wrong-name", leaf().names(&["hook.*.svc"])),
            (
                "only an IP address",
                "wrong-name",
                leaf().set(ALT_NAMES, false, sequence(&[tlv(0x87, &[127, 77, 2, 1])])),
            ),
            (
                "malformed IP address",
                "malformed-certificate",
                leaf().set(ALT_NAMES, false, sequence(&[dns(HOST), tlv(0x87, &[1, 2, 3])])),
            ),
            ("Common Name only", "common-name-only", leaf().without(ALT_NAMES)),
            ("version 1 leaf", "common-name-only", leaf().with(|l| l.is_v1 = true)),
            ("no name at all", "wrong-name", leaf().without(ALT_NAMES).with(|l| l.name.clear())),
            ("empty subject", "trusted", leaf().with(|l| l.name.clear())),
            ("no extended key usage", "trusted", leaf().without(USAGES)),
            ("clientAuth only", "wrong-key-usage", leaf().set(USAGES, false, usages(&[2]))),
            ("any usage", "trusted", leaf().set(USAGES, false, usages(&[0]))),
            ("unknown usage only", "wrong-key-usage", leaf().set(USAGES, false, usages(&[77]))),
            ("odd key usage", "trusted", leaf().set(KEY_USAGE, true, tlv(3, &[1, 2]))),
            ("leaf is a CA", "trusted", leaf().set(BASIC, true, basic(None))),
            (
                "unknown critical extension",
                "unknown-critical-extension",
                leaf().set(UNKNOWN, true, tlv(5, b"")),
            ),
            ("unknown extension", "trusted", leaf().set(UNKNOWN, false, tlv(5, b""))),
            (
                "repeated extension",
                "malformed-certificate",
                leaf().repeat(USAGES, false, usages(&[1])),
            ),
            ("critical key id", "malformed-certificate", leaf().set(KEY_ID, true, tlv(4, b"id"))),
            (
                "critical policies",
                "trusted",
                leaf().set(POLICIES, true, sequence(&[sequence(&[oid(&[0x2a, 3])])])),
            ),
            ("zero serial", "trusted", leaf().with(|l| l.serial = vec![0])),
            ("negative serial", "malformed-certificate", leaf().with(|l| l.serial = vec![0x80, 1])),
            ("SHA-1", "weak-signature", leaf().with(|l| l.hash = "sha1")),
            ("P-256 with SHA-512", "trusted", leaf().with(|l| l.hash = "sha512")),
        ] {
            self.pair(label, expected, leaf, root.clone());
        }

        let (as_ca, plain, issued) = (
            leaf().set(BASIC, true, basic(None)).self_signed(),
            leaf().self_signed(),
            leaf().signed_by(&root),
        );
        self.add("self-signed CA:TRUE, in the bundle", "trusted", &[&as_ca], &[&as_ca]);
        self.add("self-signed, in the bundle", "trusted", &[&plain], &[&plain]);
        self.add("the leaf is the bundle", "trusted", &[&issued], &[&issued]);
        self.add(
            "self-signed, reissued with its key",
            "unknown-issuer",
            &[&leaf().with(|l| l.serial = vec![7]).self_signed()],
            &[&plain],
        );
        self.add(
            "self-signed CA:TRUE, reissued with its key",
            "unknown-issuer",
            &[&as_ca.draft.clone().with(|l| l.serial = vec![7]).self_signed()],
            &[&as_ca],
        );
        self.add(
            "self-signed, regenerated",
            "same-name-other-key",
            &[&Draft::leaf().self_signed()],
            &[&as_ca],
        );
        let expired = leaf().with(|l| l.days = (-9, -1)).self_signed();
        self.add("self-signed, in the bundle, expired", "expired", &[&expired], &[&expired]);
    }

    fn roots(&mut self) {
        let (root, leaf) = (Draft::ca("root"), Draft::leaf());
        let root = || root.clone();
        let directory = || permitted(tlv(0xa4, &name("elsewhere")));
        for (label, expected, root) in [
            ("root expired", "expired", root().with(|r| r.days = (-9, -1))),
            ("root not yet valid", "not-yet-valid", root().with(|r| r.days = (1, 9))),
            ("root is CA:FALSE", "not-a-ca", root().set(BASIC, true, sequence(&[]))),
            ("root without basic constraints", "not-a-ca", root().without(BASIC)),
            ("version 1 root", "trusted", root().with(|r| r.is_v1 = true)),
            (
                "root without keyCertSign",
                "not-a-ca",
                root().set(KEY_USAGE, true, tlv(3, &[7, 0x80])),
            ),
            ("root without key usage", "trusted", root().without(KEY_USAGE)),
            ("root for clients only", "wrong-key-usage", root().set(USAGES, false, usages(&[2]))),
            (
                "root with an unknown critical extension",
                "unknown-critical-extension",
                root().set(UNKNOWN, true, tlv(5, b"")),
            ),
            ("root self-signed with SHA-1", "trusted", root().with(|r| r.hash = "sha1")),
            (
                "root with a negative serial",
                "damaged-bundle",
                root().with(|r| r.serial = vec![0x80, 1]),
            ),
            (
                "name permitted",
                "trusted",
                root().set(NAME_CONSTRAINTS, true, permitted(dns("shop.svc"))),
            ),
            (
                "name permitted below a dot",
                "trusted",
                root().set(NAME_CONSTRAINTS, true, permitted(dns(".SVC"))),
            ),
            (
                "name not permitted",
                "name-not-permitted",
                root().set(NAME_CONSTRAINTS, true, permitted(dns("op.svc"))),
            ),
            (
                "name excluded",
                "name-not-permitted",
                root().set(NAME_CONSTRAINTS, false, excluded(dns(HOST))),
            ),
            (
                "directory name constraint",
                "trusted",
                root().set(NAME_CONSTRAINTS, false, directory()),
            ),
            (
                "critical directory name constraint",
                "unknown-critical-extension",
                root().set(NAME_CONSTRAINTS, true, directory()),
            ),
        ] {
            self.pair(label, expected, leaf.clone(), root);
        }
        self.pair(
            "an unused name not permitted",
            "name-not-permitted",
            leaf.clone().names(&[HOST, "hook"]),
            root().set(NAME_CONSTRAINTS, true, permitted(dns("svc"))),
        );
        let with_ip =
            leaf.clone().set(ALT_NAMES, false, sequence(&[dns(HOST), tlv(0x87, &[127, 0, 0, 1])]));
        let network = |first| {
            root().set(
                NAME_CONSTRAINTS,
                true,
                permitted(tlv(0x87, &[first, 0, 0, 0, 255, 0, 0, 0])),
            )
        };
        self.pair("address permitted", "trusted", with_ip.clone(), network(127));
        self.pair("address not permitted", "name-not-permitted", with_ip, network(10));

        let (issued, trusted, expired) = (
            leaf.signed_by(&root()),
            root().self_signed(),
            root().with(|r| r.days = (-9, -1)).self_signed(),
        );
        let (namesake, other) = (Draft::ca("root").self_signed(), Draft::ca("other").self_signed());
        self.add(
            "CA regenerated under the same name",
            "same-name-other-key",
            &[&issued],
            &[&namesake],
        );
        self.add(
            "the same, with the signer served",
            "same-name-other-key",
            &[&issued, &trusted],
            &[&namesake],
        );
        self.add("old and new CA of one name", "trusted", &[&issued], &[&namesake, &trusted]);
        self.add(
            "another CA, with the signer served",
            "unknown-issuer",
            &[&issued, &trusted],
            &[&other],
        );
        self.add("root renewed with its key", "trusted", &[&issued], &[&expired, &trusted]);
        self.add(
            "an expired copy of the root is served",
            "trusted",
            &[&issued, &expired],
            &[&trusted],
        );
        self.add(
            "an unused served certificate has a negative serial",
            "malformed-certificate",
            &[&issued, &other.draft.with(|o| o.serial = vec![0xff]).self_signed()],
            &[&trusted],
        );
    }

    fn intermediates(&mut self) {
        let (root, middle) = (Draft::ca("root"), Draft::ca("intermediate"));
        let (trusted, leaf) = (root.clone().self_signed(), Draft::leaf().signed_by(&middle));
        let middle = || middle.clone();
        for (label, expected, middle) in [
            ("one intermediate", "trusted", middle()),
            ("intermediate expired", "expired", middle().with(|m| m.days = (-9, -1))),
            ("intermediate is not a CA", "not-a-ca", middle().without(BASIC)),
            ("version 1 intermediate", "not-a-ca", middle().with(|m| m.is_v1 = true)),
            (
                "intermediate without keyCertSign",
                "not-a-ca",
                middle().set(KEY_USAGE, true, tlv(3, &[7, 0x80])),
            ),
            (
                "intermediate for clients only",
                "wrong-key-usage",
                middle().set(USAGES, false, usages(&[2])),
            ),
            ("intermediate with pathlen 0", "trusted", middle().set(BASIC, true, basic(Some(0)))),
            (
                "intermediate signed with SHA-1",
                "weak-signature",
                middle().with(|m| m.hash = "sha1"),
            ),
            (
                "intermediate requires a policy",
                "policy-required",
                middle().set(POLICY_CONSTRAINTS, true, sequence(&[tlv(0x80, &[0])])),
            ),
            (
                "intermediate requires a policy further down",
                "trusted",
                middle().set(POLICY_CONSTRAINTS, true, sequence(&[tlv(0x80, &[2])])),
            ),
        ] {
            self.add(label, expected, &[&leaf, &middle.signed_by(&root)], &[&trusted]);
        }
        let sound = middle().signed_by(&root);
        self.add("intermediate missing", "missing-intermediate", &[&leaf], &[&trusted]);
        self.add("intermediate as the anchor", "trusted", &[&leaf], &[&sound]);
        self.add(
            "expired intermediate as the anchor",
            "expired",
            &[&leaf],
            &[&middle().with(|m| m.days = (-9, -1)).signed_by(&root)],
        );
        self.add("chain out of order", "trusted", &[&leaf, &trusted, &sound], &[&trusted]);
        self.add(
            "root with pathlen 0",
            "path-too-long",
            &[&leaf, &sound],
            &[&root.clone().set(BASIC, true, basic(Some(0))).self_signed()],
        );
        let other = Draft::ca("other");
        self.add(
            "cross-signed",
            "trusted",
            &[&leaf, &middle().signed_by(&other), &sound],
            &[&trusted],
        );
        self.add(
            "issuers in a loop",
            "missing-intermediate",
            &[&leaf, &middle().signed_by(&other), &other.signed_by(&middle())],
            &[&trusted],
        );

        let mut chain = vec![trusted.clone()];
        for depth in 0..7 {
            chain.insert(0, Draft::ca(&format!("level {depth}")).signed_by(&chain[0].draft));
        }
        chain.insert(0, Draft::leaf().signed_by(&chain[0].draft));
        self.add("seven intermediates", "trusted", &chain.iter().collect::<Vec<_>>(), &[&trusted]);
    }

    fn keys(&mut self) {
        for (kind, expected) in [
            ("rsa2048", "trusted"),
            ("P-384", "trusted"),
            ("P-521", "trusted"),
            ("ed25519", "trusted"),
        ] {
            let key = Key::new(kind);
            self.pair(
                kind,
                expected,
                Draft::leaf().with(|l| l.key = key.clone()),
                Draft::ca("root").with(|r| r.key = key),
            );
        }
        let root = |kind| Draft::ca("root").with(|r| r.key = Key::new(kind));
        self.pair("RSA-PSS", "trusted", Draft::leaf().with(|l| l.hash = "pss"), root("rsa2048"));
        self.pair("RSA-1024 root", "trusted", Draft::leaf(), root("rsa1024"));
        self.pair("RSA-768 root", "weak-signature", Draft::leaf(), root("rsa768"));
        self.pair("P-224 root", "unsupported", Draft::leaf(), root("P-224"));
        self.pair(
            "RSA-1024 root with SHA-384",
            "unsupported",
            Draft::leaf().with(|l| l.hash = "sha384"),
            root("rsa1024"),
        );
    }

    fn bundles(&mut self) {
        let root = Draft::ca("root");
        let (leaf, pem, key) =
            (Draft::leaf().signed_by(&root), root.clone().self_signed().pem(), root.key.pem);
        let block = |body: &str| {
            format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
        };
        for (label, expected, bundle) in [
            ("CRLF", "trusted", pem.replace('\n', "\r\n")),
            ("no last newline", "trusted", pem.trim_end().into()),
            ("text and a key around it", "trusted", format!("notes\n{key}{pem}more")),
            ("bad base64 beside it", "trusted", block("%%%") + &pem),
            ("bad DER beside it", "trusted", block("AAAA") + &pem),
            ("a cut block before it", "trusted", format!("{}\n{pem}", &pem[..100])),
            ("a lone newline", "empty-bundle", "\n".into()),
            ("BOM", "damaged-bundle", format!("\u{feff}{pem}")),
            ("indented", "damaged-bundle", format!("  {}", pem.replace('\n', "\n  "))),
            ("CR only", "damaged-bundle", pem.replace('\n', "\r")),
            (
                "PEM headers",
                "damaged-bundle",
                pem.replacen("-----\n", "-----\nProc-Type: 4\n\n", 1),
            ),
            ("text after the end marker", "damaged-bundle", format!("{} # root", pem.trim_end())),
            ("two joined without a newline", "damaged-bundle", format!("{}{pem}", pem.trim_end())),
        ] {
            self.0.push(Shape { label, expected, served: vec![leaf.clone()], bundle });
        }
    }
}
