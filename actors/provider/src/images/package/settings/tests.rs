use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;

fn user(files: &[(&str, &str)], variables: &[(&str, &str)]) -> (TempDir, User) {
    let home = TempDir::new().unwrap();
    for (name, text) in files {
        let file = home.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let variables = variables.iter().map(|(name, it)| (name.to_string(), it.to_string())).collect();
    let user = User { variables, home: Some(home.path().to_owned()) };
    (home, user)
}

/// All the text that a container would be given.
fn given(settings: &Settings) -> String {
    format!("{:?}{:?}{:?}", settings.variables, settings.files, Vec::from_iter(settings.paths()))
}

#[test]
fn an_npmrc_is_expanded_and_its_keys_about_the_host_are_left_out() {
    let npmrc = "\u{feff}prefix=/elsewhere\r\n@acme:registry = https://npm.test:8443/\r\n\
                 //npm.test:8443/:_authToken=${TOKEN}\r\ncafile=~/ca.pem\r\n";
    let (home, user) = user(&[(".npmrc", npmrc), ("ca.pem", "")], &[("TOKEN", "hunter2")]);
    let settings = npm::read(Path::new("/nowhere"), &user).unwrap();
    assert!(given(&settings).contains(":_authToken=hunter2\\n"));
    assert!(!given(&settings).contains("elsewhere"));
    assert!(settings.hosts.contains("npm.test:8443"));

    let rest = settings.for_package_code();
    assert!(!given(&rest).contains("hunter2"));
    assert!(rest.paths().any(|path| *path == home.path().join("ca.pem")));
}

#[test]
fn a_credential_is_noticed_wherever_it_is_written() {
    let index = ("PIP_INDEX_URL", "https://index.test/simple");
    let list = "[global]\nextra-index-url =\n  https://a.test\n  https://me:hunter2@b.test\n";
    let netrc = "machine index.test\n login me password hunter2\nmachine mail.test password other";
    let token = "https://index.test/hunter2hunter2hunter2/simple";
    let uv = [(".local/bin/uv", ""), (".config/uv/uv.toml", "[[index]]\nurl='https://hunter2@a'")];
    for (_home, user) in [
        user(&[(".pip/pip.conf", list)], &[]),
        user(&[(".netrc", netrc)], &[index]),
        user(&[], &[("PIP_INDEX_URL", token)]),
        user(&[], &[("PIP_PROXY", "me:hunter2@proxy.test:3128")]),
        user(&uv, &[]),
        user(&uv[..1], &[("UV_INDEX", "a=https://a.test"), ("UV_INDEX_A_PASSWORD", "hunter2")]),
    ] {
        let settings = pypi::read(&user).unwrap();
        assert!(given(&settings).contains("hunter2") && !given(&settings).contains("other"));
        assert!(!given(&settings.for_package_code()).contains("hunter2"));
    }
}

#[test]
fn uvs_index_is_never_passed_over_for_the_public_one() {
    let (_home, user) = user(&[], &[("UV_DEFAULT_INDEX", "https://index.test/simple")]);
    assert!(matches!(pypi::read(&user), Err(PackageError::NoUv)));
}
