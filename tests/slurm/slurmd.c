/* Stands in for slurmd as the hooks' parent: it runs each line of its input. -G goes to REAL. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char line[65536];

	if (argc > 1 && !strcmp(argv[1], "-G"))
		return setenv("NAME", argv[0], 1) || execv(REAL, argv);
	while (fgets(line, sizeof line, stdin)) {
		printf("%d\n", WEXITSTATUS(system(line)));
		fflush(stdout);
	}
	return 0;
}
