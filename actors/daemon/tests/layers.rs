//! Keeps the daemon's modules in layers, with no circle of imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 5] = ["base", "resources", "run", "fleet", "doors"];

/// The index of a layer, and one of its modules. The name is empty for the layer's own `mod.rs`.
type Module = (usize, String);

type Imports = BTreeMap<Module, BTreeSet<Module>>;

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).expect("a folder").flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The module that a path from the crate's root lies in.
fn module_of(path: &[&str]) -> Option<Module> {
    let layer = LAYERS.iter().position(|layer| Some(layer) == path.first())?;
    let name = path.get(1).filter(|name| name.starts_with(char::is_lowercase));
    Some((layer, name.unwrap_or(&"").to_string()))
}

/// The modules that `code`, in the file at `place`, names by a `crate::`, `super::` or `self::` path.
fn named_in(code: &str, place: &[&str]) -> BTreeSet<Module> {
    let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let words =
        lines.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)));
    let paths = words.filter(|word| word.contains("::")).filter_map(|word| {
        let segments: Vec<_> = word.split("::").collect();
        let ups = segments.iter().take_while(|segment| **segment == "super").count();
        let (start, rest) = match segments[0] {
            "crate" => (&place[..0], &segments[1..]),
            "self" => (place, &segments[1..]),
            "super" => (&place[..place.len() - ups], &segments[ups..]),
            _ => return None,
        };
        let path = [start, rest].concat();
        assert!(
            !path.is_empty() && !path[0].is_empty(),
            "{place:?}: write one `use` for each layer"
        );
        Some(
            module_of(&path)
                .unwrap_or_else(|| panic!("{place:?} imports {word}, above all layers")),
        )
    });
    paths.collect()
}

fn imports() -> Imports {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = Imports::new();
    for file in LAYERS.iter().flat_map(|layer| files(&source.join(layer))) {
        let name = file.strip_prefix(&source).expect("it is in src").with_extension("");
        let place: Vec<_> =
            name.iter().flat_map(|it| it.to_str()).filter(|it| *it != "mod").collect();
        let module = module_of(&place).expect("it is in a layer");
        let mut named = named_in(&fs::read_to_string(&file).expect("it is text"), &place);
        named.remove(&module);
        imports.entry(module).or_default().extend(named);
    }
    imports
}

/// The modules that are in a circle of imports, or import one that is. Repeatedly removes those that
/// import none of the remaining modules.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let left: BTreeSet<_> = imports.keys().cloned().collect();
        imports.retain(|_, imported| !imported.is_disjoint(&left));
        if imports.len() == left.len() {
            return imports;
        }
    }
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    for ((layer, name), imported) in imports() {
        let higher: Vec<_> = imported.iter().filter(|(other, _)| *other > layer).collect();
        assert!(higher.is_empty(), "{}::{name} imports {higher:?}", LAYERS[layer]);
    }
}

#[test]
fn no_modules_import_each_other() {
    let mut imports = imports();
    assert_eq!(circles(imports.clone()), Imports::new());

    let upwards = named_in("use super::super::launcher::Launcher;", &["run", "machine", "events"]);
    imports.entry((2, "machine".into())).or_default().extend(upwards);
    assert!(!circles(imports).is_empty(), "a circle would not be noticed");
}

#[test]
fn only_the_files_that_join_the_layers_lie_outside_them() {
    let source = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).expect("a folder");
    let names = source.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let others: BTreeSet<_> = names.filter(|name| !LAYERS.contains(&&**name)).collect();
    assert_eq!(others, ["daemon.rs", "lib.rs", "rules.rs"].map(String::from).into());
}
