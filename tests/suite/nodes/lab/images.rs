//! The images that every node starts with. There is no registry.

use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;

use super::{Lab, SWITCH, repository, run};

impl Lab {
    pub(super) fn build_images(&self) {
        let guard = repository("target/image/webhook-guard.tar");
        assert!(Path::new(&guard).exists(), "{guard} is missing; `make e2e` builds it");
        let bin = self.path("images/root/bin");
        std::fs::create_dir_all(&bin).unwrap();
        std::fs::copy(guard, self.path("images/guard.tar")).unwrap();

        let busybox = run("sh", &["-c", "command -v busybox"]);
        std::fs::copy(busybox.trim(), format!("{bin}/busybox")).unwrap();
        for applet in ["cat", "false", "nc", "sh", "sleep"] {
            symlink("busybox", format!("{bin}/{applet}")).unwrap();
        }
        let layer = self.path("images/archive/layer.tar");
        std::fs::create_dir(self.path("images/archive")).unwrap();
        run("tar", &["-cf", &layer, "-C", &self.path("images/root"), "bin"]);
        let digest = format!("sha256:{}", &run("sha256sum", &[&layer])[..64]);

        // The vendor's pod only relays, to a webhook in the test's process that the test can break.
        let relay = format!("trap exit TERM; nc -ll -p 8443 -e nc {SWITCH} 8443 & wait");
        let images = [("toolbox", "exec sleep 86400"), ("gmsa-webhook", &relay)].map(|(name, command)| {
            let config = json!({
                "os": "linux",
                "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
                "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", command]},
                "rootfs": {"type": "layers", "diff_ids": [digest]},
            });
            self.write(&format!("images/archive/{name}.json"), config.to_string());
            json!({"Config": format!("{name}.json"), "RepoTags": [format!("{name}:1")], "Layers": ["layer.tar"]})
        });
        self.write("images/archive/manifest.json", json!(images).to_string());
        run("tar", &["-cf", &self.path("images/lab.tar"), "-C", &self.path("images/archive"), "."]);
    }
}
