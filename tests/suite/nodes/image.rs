//! The archive that `make image` writes, and that every scenario runs.

use serde_json::{Value, json};

use crate::shipping::{repository, run};
use crate::support::Folder;

#[test]
#[ignore = "needs the image: run `make e2e`"]
fn it_is_under_22_mb_and_holds_one_program_for_a_user_who_is_not_root() {
    let (archive, folder) = (repository("target/image/webhook-guard.tar"), Folder::new());
    let size = std::fs::metadata(&archive).unwrap().len();
    assert!(size <= 22_000_000, "the image has {size} bytes");

    run("tar", &["-xf", &archive, "-C", &folder.path("")]);
    let read = |name: &str| serde_json::from_str::<Value>(&folder.read(name)).unwrap();
    let manifest = read("manifest.json")[0].take();
    let config = read(manifest["Config"].as_str().unwrap())["config"].take();
    assert_eq!(config["User"], "65532:65532");
    assert_eq!(config["Entrypoint"], json!(["webhook-guard"]));
    let layers = manifest["Layers"].as_array().unwrap().iter();
    let listing: String =
        layers.map(|layer| run("tar", &["-tf", &folder.path(layer.as_str().unwrap())])).collect();
    let files: Vec<_> = listing.lines().filter(|name| !name.ends_with('/')).collect();
    assert_eq!(files, ["LICENSE", "usr/local/bin/webhook-guard"]);
}
