//! Where settings come from.

use std::process::Command;
use std::{env, panic, thread};

use ulpine::Determinism::{Invariant, Off, Process, Runs};
use ulpine::Precision::{Fp32, Ieee, Tf32};
use ulpine::policy::{Framework, Policy, Settings, Source};
use ulpine::{Determinism, Device, Matmul, Precision, Vendor};

use crate::assert_refused;

const PRECISION: &str = "ULPINE_PRECISION";
const DETERMINISM: &str = "ULPINE_DETERMINISM";
const NVIDIA: &str = "NVIDIA_TF32_OVERRIDE";
const AMD: &str = "HIPBLASLT_ALLOW_TF32";

/// Sets or removes a variable.
type SetVariable = fn(&str, Option<&str>);

/// Runs the calling test again in a process of its own, with none of the variables set, and there runs `body`.
fn alone(body: impl FnOnce(SetVariable)) {
    const MARK: &str = "ULPINE_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        // SAFETY: this process runs only this test, whose thread is the only one that uses the environment.
        return body(|name, value| unsafe {
            match value {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        });
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = [PRECISION, DETERMINISM, NVIDIA, AMD].iter().fold(&mut command, Command::env_remove).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
}

fn both(precision: Precision, determinism: Determinism) -> Settings {
    Settings { precision: Some(precision), determinism: Some(determinism) }
}

fn in_force() -> Policy {
    Settings::default().resolve(None).unwrap()
}

#[track_caller]
fn assert_policy(policy: Policy, precision: (Precision, Source), determinism: (Determinism, Source)) {
    assert_eq!((policy.precision, policy.precision_source), precision);
    assert_eq!((policy.determinism, policy.determinism_source), determinism);
}

#[test]
fn each_source_beats_all_those_after_it() {
    alone(|set| {
        assert_policy(in_force(), (Fp32, Source::Default), (Runs, Source::Default));
        Framework { allows_tf32: true, deterministic: false }.scope(|| {
            assert_policy(in_force(), (Tf32, Source::Framework), (Runs, Source::Default));
            set(PRECISION, Some("ieee"));
            set(DETERMINISM, Some("off"));
            assert_policy(in_force(), (Ieee, Source::Environment(PRECISION)), (Off, Source::Environment(DETERMINISM)));
            both(Fp32, Invariant).set_for_process();
            assert_policy(in_force(), (Fp32, Source::Process), (Invariant, Source::Process));
            both(Tf32, Process).scope(|| {
                assert_policy(in_force(), (Tf32, Source::Scope), (Process, Source::Scope));
                assert_policy(
                    both(Ieee, Runs).resolve(None).unwrap(),
                    (Ieee, Source::Argument),
                    (Runs, Source::Argument),
                );
            });
            Settings::default().set_for_process();
            assert_eq!(in_force().precision_source, Source::Environment(PRECISION));
        });
    });
}

#[test]
fn a_scope_keeps_what_it_leaves_open_and_ends_with_its_body() {
    alone(|_| {
        both(Tf32, Off).scope(|| {
            let inner = Settings { precision: Some(Ieee), determinism: None };
            assert_policy(inner.scope(in_force), (Ieee, Source::Scope), (Off, Source::Scope));
            assert!(panic::catch_unwind(|| inner.scope(|| panic!("on purpose"))).is_err());
            assert_eq!(in_force().precision, Tf32);
            assert_eq!(thread::spawn(in_force).join().unwrap().precision_source, Source::Default);
        });
        assert_eq!(in_force().precision_source, Source::Default);
    });
}

#[test]
fn the_setter_reaches_every_thread_and_keeps_every_value() {
    alone(|_| {
        for (precision, determinism) in Precision::ALL.into_iter().flat_map(|p| Determinism::ALL.map(|d| (p, d))) {
            both(precision, determinism).set_for_process();
            let policy = thread::spawn(in_force).join().unwrap();
            assert_policy(policy, (precision, Source::Process), (determinism, Source::Process));
        }
    });
}

#[test]
fn a_framework_that_demands_determinism_only_raises_it() {
    alone(|_| {
        let framework = Framework { allows_tf32: false, deterministic: true };
        let level = |level| framework.scope(|| both(Fp32, level).resolve(None).unwrap().determinism);
        assert_eq!(Determinism::ALL.map(level), [Runs, Runs, Runs, Invariant]);
    });
}

#[test]
fn a_change_to_the_environment_takes_effect_at_the_next_call() {
    alone(|set| {
        let device = Device::open("sim:sm_90a").unwrap();
        let (a, b) = (device.zeros::<f32>(&[2, 128]).unwrap(), device.zeros::<f32>(&[128, 2]).unwrap());
        let used = || Matmul::new().explain(&a, &b).unwrap().1;
        set(DETERMINISM, Some("invariant"));
        for (text, precision) in [(Some("tf32"), Tf32), (Some("ieee"), Ieee), (None, Fp32), (Some(" TF32\r"), Tf32)] {
            set(PRECISION, text);
            assert_eq!(used().precision, precision, "{text:?}");
        }
        for (text, precision) in [(Some("0"), Fp32), (None, Tf32)] {
            set(NVIDIA, text);
            assert_eq!(used().precision, precision, "{text:?}");
        }
        for (text, level) in [(Some("off"), Off), (Some("Invariant"), Invariant), (Some(""), Runs), (Some(" "), Runs)] {
            set(DETERMINISM, text);
            assert_eq!(used().policy.determinism, level, "{text:?}");
        }
    });
}

#[test]
fn vendor_switches_only_raise_tf32_and_only_for_their_vendor() {
    alone(|set| {
        let devices = ["cpu", "sim:sm_90a", "sim:gfx942"].map(|name| Device::open(name).unwrap());
        let on_each = |asked| devices.each_ref().map(|device| device.policy(both(asked, Runs)).unwrap().precision);
        for (nvidia, amd, expected) in [
            (None, None, [Tf32, Tf32, Fp32]),
            (Some("0"), Some("1"), [Tf32, Fp32, Tf32]),
            (Some("1"), Some("0"), [Tf32, Tf32, Fp32]),
            (Some(""), Some("true"), [Tf32, Tf32, Fp32]),
            (Some("1"), Some("1"), [Tf32, Tf32, Tf32]),
        ] {
            set(NVIDIA, nvidia);
            set(AMD, amd);
            assert_eq!(on_each(Tf32), expected, "{nvidia:?} and {amd:?}");
            assert_eq!([Ieee, Fp32].map(on_each), [[Ieee; 3], [Fp32; 3]]);
        }
        set(NVIDIA, Some("0"));
        let policy = both(Tf32, Runs).resolve(Some(Vendor::Nvidia)).unwrap();
        assert_eq!((policy.asked, policy.precision_source), (Tf32, Source::VendorSwitch(NVIDIA)));
    });
}

#[test]
fn a_bad_value_lists_the_valid_ones_and_touches_no_output() {
    alone(|set| {
        let cpu = Device::cpu();
        let (x, mut out) = (cpu.zeros::<f32>(&[1, 1]).unwrap(), cpu.upload(&ndarray::array![[7.0_f32]]).unwrap());
        for (variable, valid) in [(PRECISION, "ieee, fp32, tf32"), (DETERMINISM, "off, process, runs, invariant")] {
            set(variable, Some("highest"));
            assert_refused(Matmul::new().run_into(&mut out, &x, &x), &[variable, "\"highest\"", valid]);
            assert!(both(Ieee, Runs).resolve(None).is_ok(), "an earlier source hides the variable");
            set(variable, None);
        }
        assert_eq!(out.to_vec().unwrap(), [7.0]);
    });
}

#[test]
fn the_tuning_variable_is_read_at_every_call() {
    alone(|set| {
        let (file, fixture) = (tempfile::NamedTempFile::new().unwrap(), include_str!("../fixtures/tuning-v1.json"));
        set("ULPINE_TUNING", file.path().to_str());
        assert_refused(ulpine::tune::winners(), &["ULPINE_TUNING", "damaged"]);
        std::fs::write(&file, fixture).unwrap();
        for (value, winners) in [(file.path().to_str(), 2), (None, 0), (file.path().to_str(), 2), (Some(""), 0)] {
            set("ULPINE_TUNING", value);
            assert_eq!(ulpine::tune::winners().unwrap(), winners);
        }
    });
}
