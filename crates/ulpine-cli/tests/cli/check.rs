use crate::Folder;

#[test]
fn it_runs_the_chosen_cases_and_counts_them() {
    let folder = Folder::new();
    let ran = folder.run("check copytest.twice AcrossTheBus/Spaced -v --junit report.xml");
    let ran = ran.says(&["passed   CopyTest.Twice", "skipped  CopyTest.AcrossTheBus/Spaced: needs a GPU"]);
    assert!(ran.stdout.ends_with("\n1 passed, 0 failed, 1 skipped\n") && ran.stderr.contains("on cpu"), "{ran:#?}");
    assert!(String::from_utf8(folder.read("report.xml")).unwrap().contains(r#"name="Twice" classname="CopyTest""#));
    assert_eq!(folder.run("check --list CopyTest.Tw").says(&[]).stdout, "CopyTest.Twice\n");
}

#[test]
fn a_filter_that_matches_nothing_is_an_error() {
    Folder::new().run("check CopyTest.Twice Nothing").fails(&["\"Nothing\" matches no case"]);
}

#[test]
fn failures_set_the_exit_code_until_a_manifest_disables_them() {
    let folder = Folder::new();
    // This device has room for the small copy only.
    let check = |more| folder.run(&format!("check Twice Types/float64 --device sim:sm_90a,memory=20000 {more}"));
    let ran = check("");
    assert!(ran.code == Some(1) && ran.stdout.contains("FAILED   CopyTest.Types/float64"), "{ran:#?}");
    assert!(ran.stdout.ends_with("\n1 passed, 1 failed, 0 skipped\n"), "{ran:#?}");

    folder.write("off.txt", "// Bring-up\r\n\tCopyTest.Types/float64\tsm_9.*\r\nCopyTest.Twice sim:.*\r\n");
    check("--manifest off.txt").says(&["float64: disabled by line 2", "0 passed, 0 failed, 2 skipped"]);
    check("--manifest off.txt --run-disabled").says(&[
        "NOW PASSES  CopyTest.Twice: disabled by line 3",
        "still fails",
        "1 passed, 0 failed, 1 skipped",
    ]);
    folder.run("check Twice --manifest off.txt").says(&["1 passed, 0 failed, 0 skipped"]);
}

#[test]
fn a_bad_manifest_is_an_error() {
    let folder = Folder::new();
    folder.run("check --manifest off.txt").fails(&["cannot read", "off.txt"]);
    folder.write("off.txt", "\nCopyTest.Thrice .*\n");
    folder.run("check --manifest off.txt").fails(&["off.txt: line 2", "CopyTest.Thrice"]);
}

#[test]
fn shards_share_out_the_cases() {
    let folder = Folder::new();
    let list = |shard| folder.run(&format!("check --list CopyTest --shard {shard}")).says(&[]).stdout.clone();
    let (all, second) = (list("1/1"), list("2/3"));
    assert_eq!(Vec::from_iter(second.lines()), Vec::from_iter(all.lines().skip(1).step_by(3)));
    for shard in ["0/3", "4/3", "3", "1/0"] {
        let ran = folder.run(&format!("check --list --shard {shard}"));
        assert!(ran.code == Some(2) && ran.stderr.contains("expected K/N"), "{ran:#?}");
    }
}
