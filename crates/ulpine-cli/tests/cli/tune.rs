use serde_json::Value;
use ulpine::Device;
use ulpine::io::write_npy;

use crate::{Folder, Ran};

const TUNE: &str = "tune --device sim:sm_80 -o tuning.json";
const MATMUL: &str = "matmul a.npy a.npy -o c.npy --explain";

/// A folder with a 6×6 `a.npy`, and a `tuning.json` for its square.
fn tuned() -> (Folder, Value) {
    let folder = Folder::new();
    write_npy(folder.path("a.npy"), &Device::cpu().zeros::<f32>(&[6, 6]).unwrap()).unwrap();
    folder.run(&format!("{TUNE} --shape 6x6x6 --layout nn")).says(&["6x6x6", "winners: 1"]);
    let file = serde_json::from_slice(&folder.read("tuning.json")).unwrap();
    (folder, file)
}

#[test]
fn a_file_is_read_back_through_the_option_or_the_variable() {
    let (folder, mut file) = tuned();
    let line = format!("{MATMUL} --device sim:sm_80");
    let winner = file["winners"][0]["kernel"].as_str().unwrap();
    folder.run(&format!("{line} --tuning tuning.json")).says(&[&format!(" {winner}\n")]);

    file.as_object_mut().unwrap().remove("checksum");
    let a = Device::open("sim:sm_80").unwrap().zeros::<f32>(&[6, 6]).unwrap();
    let allowed = ulpine::Matmul::new().kernels(&a, &a).unwrap();
    let kernels = [&*allowed[1], &*allowed[2]];
    for kernel in kernels {
        assert!(!folder.run(&line).says(&[]).stdout.contains(kernel));
        file["winners"][0]["kernel"] = kernel.into();
        folder.write(kernel, file.to_string());
    }
    Ran::of(folder.command(&line).env("ULPINE_TUNING", kernels[0])).says(&[kernels[0]]);
    let mut both = folder.command(&format!("{line} --tuning {}", kernels[1]));
    Ran::of(both.env("ULPINE_TUNING", kernels[0])).says(&[kernels[1]]);
}

#[test]
fn a_file_can_be_added_to() {
    let (folder, _) = tuned();
    folder.run(&format!("{TUNE} matmul --shape 2x3x4 --tuning tuning.json")).says(&["winners: 2"]);
    folder.run("info --tuning tuning.json").says(&["winners known: 2"]);
}

#[test]
fn an_earlier_release_loses_no_winner_even_if_its_kernel_is_gone() {
    let (folder, mut file) = tuned();
    file.as_object_mut().unwrap().remove("checksum");
    (file["release"], file["winners"][0]["kernel"]) = ("0.0.1".into(), "retired".into());
    folder.write("old.json", file.to_string());
    folder.run(&format!("{MATMUL} --device sim:sm_80 --tuning old.json")).says(&[]);
    folder.run(&format!("{TUNE} --shape 2x3x4 --tuning old.json")).says(&["winners: 2"]);
    let saved: serde_json::Value = serde_json::from_slice(folder.read("tuning.json").as_ref()).unwrap();
    assert!(saved["winners"].as_array().unwrap().contains(&file["winners"][0]));
}

#[test]
fn a_bad_file_is_named_before_anything_is_written_and_can_be_made_again() {
    let (folder, mut file) = tuned();
    file["version"] = 2.into();
    folder.write("later.json", file.to_string());
    folder.write("cut.json", &folder.read("tuning.json")[..200]);
    for (name, fault) in [("later.json", "version 2"), ("cut.json", "damaged"), ("none.json", "cannot read")] {
        folder.run(&format!("{MATMUL} --tuning {name}")).fails(&[name, fault]);
        for device in ["cpu", "sim:sm_80"] {
            let mut command = folder.command(&format!("{MATMUL} --device {device}"));
            Ran::of(command.env("ULPINE_TUNING", name)).fails(&["ULPINE_TUNING", name, fault]);
        }
    }
    assert!(!folder.path("c.npy").exists());
    Ran::of(folder.command(&format!("{TUNE} --shape 2x2x2")).env("ULPINE_TUNING", "later.json")).says(&["winners: 1"]);
}
