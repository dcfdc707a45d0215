#!/bin/sh
# @SIGNATURE@. @PURPOSE@.
PATH=@PATH@ exec @COMMAND@ hook slurm @EVENT@
