#!/bin/sh
# @SIGNATURE@. The @EVENT@ for a site that does not use the plugin: Slurm
# confines the job, and cgdev keeps track of which job has which device.
PATH=@PATH@ exec @COMMAND@ hook slurm @EVENT@
